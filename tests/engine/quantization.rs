//! Whole models in FP8.

use specflow::backend::{Device, Quantization};
use specflow::engine::{Engine, EpisodeOutput, EpisodeRequest, Limits, MemoryPlan, Model};
use specflow::solver::{Overrides, Problem, Report};
use specflow::weights::Folder;

on_every_device!(fp8: nano_still_solves_levels, nano_takes_fp8_attention_on_the_cpu_alone);

fn limits() -> Limits {
    Limits { max_model_len: 4096, ..Limits::default() }
}

fn load_nano(device: &Device, quantization: Quantization) -> anyhow::Result<Engine> {
    Engine::load(device, &Model { quantization, ..Model::nano()? }, limits())
}

fn nano_still_solves_levels(device: &Device) {
    let first_logits = |outcome: &EpisodeOutput| outcome.hops[0].recording.as_ref().unwrap().logits.clone();
    both_solve_and_differ(device, [Quantization::None, Quantization::Fp8], first_logits);
}

fn nano_takes_fp8_attention_on_the_cpu_alone(device: &Device) {
    if device.kind() == "cpu" {
        let first_drawing =
            |outcome: &EpisodeOutput| outcome.hops[1].recording.as_ref().unwrap().workspace.values.clone();
        let settings = [Quantization::Fp8, Quantization::Fp8Attention];
        return both_solve_and_differ(device, settings, first_drawing);
    }
    let refusal = load_nano(device, Quantization::Fp8Attention).err().unwrap();
    assert!(format!("{refusal:#}").contains("needs heads of 128"), "{refusal:#}");
}

fn both_solve_and_differ(device: &Device, settings: [Quantization; 2], changed: fn(&EpisodeOutput) -> Vec<f32>) {
    let mut engines = settings.map(|quantization| load_nano(device, quantization).unwrap());
    for text in ["lake4", "maze5", "room4"].map(|name| crate::support::test_file(&format!("golden/{name}.txt"))) {
        let level = crate::level(&std::fs::read_to_string(text).unwrap());
        let task = level.task();
        let problem = Problem::level(level, None, engines[0].manifest(), &Overrides::default()).unwrap();
        let [plain, quantised] = engines.each_mut().map(|engine| {
            let outcome = engine.run(EpisodeRequest { record: true, ..problem.request() }, |_| {}).unwrap();
            assert!(Report::new(&problem, &outcome, engine.platform()).succeeded(), "{task:?}");
            changed(&outcome)
        });
        assert!(plain != quantised, "nothing was quantised");
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn the_published_stack_fits_in_34_gb_on_cuda_fp8() {
    let model = Model { quantization: Quantization::Fp8, ..Model::open(Folder::built_in("paper")).unwrap() };
    let bytes = MemoryPlan::new(&Device::cuda().unwrap(), &model, limits()).unwrap().weight_bytes;
    println!("{bytes} bytes of weights");
    assert!(bytes <= 34_000_000_000);
}
