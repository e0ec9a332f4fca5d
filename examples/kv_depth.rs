//! The KV cache's size against depth: solves a maze, then feeds the same thoughts to `accumulate`.
//!
//! `cargo run --release --example kv_depth`

use specflow::backend::Device;
use specflow::engine::{Engine, EpisodeRequest, Limits, Mode, Model};
use specflow::solver::{Overrides, Problem};
use specflow::tasks::{Level, Task};

fn main() -> anyhow::Result<()> {
    let mut engine =
        Engine::load(&Device::cuda().unwrap_or_else(|_| Device::cpu()), &Model::nano()?, Limits::default())?;
    let problem =
        Problem::level(Level::generate(Task::Maze, 16, 0, 0)?, None, engine.manifest(), &Overrides::default())?;
    let specflow = engine.run(problem.request(), |_| {})?;

    let mut request = EpisodeRequest {
        forced_thoughts: specflow.hops.iter().map(|hop| hop.thought.clone()).collect(),
        ..problem.request()
    };
    request.settings.mode = Mode::Accumulate;
    let accumulate = engine.run(request, |_| {})?;

    println!("KiB on {}\nhop  specflow: pictures  total  accumulate: pictures  total", engine.device().kind());
    for (hop, (flat, growing)) in (1..).zip(specflow.hops.iter().zip(&accumulate.hops)) {
        let [a, b, c, d] =
            [flat.kv_bytes.pictures, flat.kv_bytes.total, growing.kv_bytes.pictures, growing.kv_bytes.total]
                .map(|bytes| bytes / 1024);
        println!("{hop:>3} {a:>19} {b:>6} {c:>21} {d:>6}");
    }
    Ok(())
}
