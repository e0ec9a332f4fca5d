//! All that can be checked without loading weights or changing a file.

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use rayon::prelude::*;

use super::answer::{Answer, Failure};
use super::job::{Options, print};
use super::results::{cannot_write, check_output, open_finished};
use super::row::Row;
use super::{Batch, Tally};
use crate::engine::{Inspector, MemoryPlan, Platform, Sampling};
use crate::panics::contained;
use crate::staging;

impl Batch {
    /// Prints an error row for each bad row. The tally has the good ones as left to run.
    pub fn dry_run(&self) -> Result<Tally> {
        let Options { input, output, resume, .. } = &self.options;
        let (mut pending, mut tally) = (self.survey()?, Tally::default());
        if let Some(pending) = &mut pending {
            check_output(output, input)?;
            staging::stage(output).with_context(|| cannot_write(output))?;
            if output.exists() {
                let audit = resume.audit(
                    (&open_finished(output)?, output),
                    &self.fingerprint()?,
                    pending,
                    &self.folders().pictures,
                )?;
                (tally.results, tally.errors) = (audit.results, audit.errors);
            }
        }
        for device in &self.devices {
            let device = device.open()?;
            let plan = MemoryPlan::new(&device, &self.model, self.limits)?;
            let [weights, cache, free] =
                [plan.weight_bytes, plan.kv_bytes, plan.free_bytes].map(|bytes| HumanBytes(bytes as u64));
            (self.tell)(&format!("{}: {weights} of weights and {cache} of KV cache, of {free} free", device.kind()));
        }
        let preparer = self.preparer(Sampling::default(), Platform::default())?;
        let inspector = Inspector::new(&self.model, self.limits)?;
        let check = |row: Row| {
            let label = row.label.clone();
            let prepared = contained(|| preparer.prepare(row)).map_err(Failure::Invalid);
            let checked = prepared.and_then(|(work, _)| contained(|| inspector.check(work)).map_err(Failure::Failed));
            let Err(failure) = checked else { return Ok((1, 0)) };
            print(&Answer { label, result: Err(failure) }.into_line()?).map(|()| (0, 1))
        };
        let counts = self.rows(pending)?.par_bridge().map(|row| row.and_then(check));
        let (good, bad) = counts.try_reduce(|| (0, 0), |sum, next| Ok((sum.0 + next.0, sum.1 + next.1)))?;
        Ok(Tally { left: good, errors: tally.errors + bad, ..tally })
    }
}
