//! The thread of one device, and the queue that all of them take their requests from.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use super::preprocessor::Prepared;
use super::submission::Listener;
use super::{Engine, Load, RequestId};

#[derive(Default)]
pub(super) struct State {
    /// Oldest first.
    pub waiting: VecDeque<(Prepared, Listener)>,
    /// The requests that are on their way to `waiting`.
    pub preparing: usize,
    pub is_closed: bool,
    /// For each engine that runs, as of its last step.
    pub loads: HashMap<usize, Load>,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// Why an engine has stopped. It is set before that engine's requests end.
    pub failure: Arc<OnceLock<String>>,
}

impl Queue {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With no engine left the waiting requests are dropped, and their listeners say so.
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        let orphans = state.loads.is_empty().then(|| std::mem::take(&mut state.waiting));
        drop((state, orphans));
        self.changed.notify_all();
    }
}

pub(super) struct Worker {
    index: usize,
    pub engine: Engine,
    listeners: HashMap<RequestId, Listener>,
    queue: Arc<Queue>,
}

impl Worker {
    pub fn new(index: usize, engine: Engine, queue: Arc<Queue>) -> Self {
        let worker = Self { index, engine, listeners: HashMap::new(), queue };
        worker.report_load();
        worker
    }

    fn report_load(&self) {
        self.queue.lock().loads.insert(self.index, self.engine.current_load());
        for job in &self.engine.scheduler.running {
            self.listeners.get(&job.request.id).inspect(|listener| listener.set_busy_time(job.seconds.total));
        }
    }

    /// Replies and drawings each have their own room, so that a reply need not wait for the flow's passes.
    fn choose(&self, waiting: &VecDeque<(Prepared, Listener)>) -> Option<usize> {
        let scheduler = &self.engine.scheduler;
        let draws = |prepared: &Prepared| prepared.inputs.drawn().is_some();
        // The kind that has fewer places goes first, so that neither can starve the other.
        let draws_first =
            2 * scheduler.requests().filter(|request| draws(&request.prepared)).count() <= self.listeners.len();
        [draws_first, !draws_first].into_iter().filter(|&kind| scheduler.has_room(kind)).find_map(|kind| {
            let queue = waiting.iter().map(|(prepared, _)| (prepared.needs, draws(prepared) == kind));
            scheduler.turns.choose(scheduler.requests().map(|request| request.prepared.needs), queue)
        })
    }

    /// Takes only as much as keeps the device busy, so that work ends soon after it starts, and the rest stays free for
    /// another device. Without any it waits. Returns false if none will come.
    fn fill(&mut self) -> bool {
        let queue = self.queue.clone();
        let mut state = queue.lock();
        loop {
            state.waiting.retain(|(_, listener)| !listener.is_closed());
            while let Some((prepared, listener)) =
                self.choose(&state.waiting).and_then(|place| state.waiting.remove(place))
            {
                self.listeners.insert(self.engine.enqueue(Ok(prepared)), listener);
            }
            if !self.listeners.is_empty() || (state.is_closed && state.preparing == 0) {
                return !self.listeners.is_empty();
            }
            state = queue.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn serve(mut self) {
        loop {
            self.listeners.extract_if(|_, listener| listener.is_closed()).for_each(|(id, _)| self.engine.cancel(id));
            self.report_load();
            if !self.fill() {
                return;
            }
            match self.engine.step() {
                Ok(events) => {
                    self.report_load();
                    for (id, event) in events {
                        self.listeners.entry(id).and_modify(|listener| listener.send(event));
                    }
                }
                Err(error) => return drop(self.queue.failure.set(format!("{error:#}"))),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if thread::panicking() {
            _ = self.queue.failure.set("it panicked".into());
        }
        self.queue.change(|state| _ = state.loads.remove(&self.index));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Model;
    use crate::engine::tests::{episode, load, reply};

    #[test]
    fn a_reply_does_not_wait_behind_drawings_for_which_there_is_no_room() {
        let (queue, (mut engine, _)) = (Arc::<Queue>::default(), load(&Model::nano().unwrap()));
        engine.scheduler.runner.flow_runner().unwrap().sampler.pass_rows = 1;
        let _submissions = [episode(3), episode(3), reply(32)].map(|work| {
            let (listener, submission) = Listener::new(Box::new(drop), Arc::default());
            queue.lock().waiting.push_back((engine.scheduler.runner.preprocessor.prepare(work).unwrap(), listener));
            submission
        });
        let mut worker = Worker::new(0, engine, queue.clone());
        assert!(worker.fill());
        let left: Vec<_> = queue.lock().waiting.iter().map(|(prepared, _)| prepared.inputs.drawn().is_some()).collect();
        assert_eq!((worker.listeners.len(), left), (2, vec![true]));
    }
}
