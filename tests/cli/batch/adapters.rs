//! Jobs whose rows name their adapters.

use std::process::Stdio;

use super::*;
use crate::sandbox::Run;
use crate::support::{test_file, write_lora};

const NAMES: [Option<&str>; 4] = [Some("a"), None, Some("b"), Some("c")];
const MODULES: &str = "--lora-modules a=a.safetensors b=b.safetensors:0.5 c=c.safetensors";
const ROWS: usize = 12;

fn name_of(id: usize) -> Option<&'static str> {
    NAMES[(id * 3 + id / 4) % 4]
}

fn row(id: usize, lora: Option<&str>) -> Value {
    json!({"custom_id": id, "image": "in.png", "prompt": format!("red {}", id % 2), "output": format!("{id}.png"), "lora": lora})
}

/// `wrap` may put the command under the emulator.
fn check_killed_job(wrap: impl Fn(&Sandbox, &str) -> std::process::Command) {
    let (sandbox, model) = (Sandbox::new(), test_file("fixtures/edit").canonicalize().unwrap());
    image::RgbImage::from_fn(32, 32, |x, y| image::Rgb([x * 8, y * 8, x * y].map(|level| level as u8)))
        .save(sandbox.path("in.png"))
        .unwrap();
    for (seed, name, parts) in
        [(1, "a", ["to_q", "img_mod"]), (2, "b", ["to_q", "img_mlp"]), (3, "c", ["to_v", "txt_mod"])]
    {
        write_lora(&model.join("transformer"), &parts, seed, &sandbox.path(&format!("{name}.safetensors")));
    }
    let batch = |name: &str, flags: &str| {
        let line = format!(
            "batch -i {name}.jsonl -o {name}.out --out {name} --steps 2 --no-resize --max-model-len 512 --max-num-seqs 2 {flags}"
        );
        let mut command = wrap(&sandbox, &line);
        command.arg("--model").arg(&model);
        command
    };
    sandbox.write("mixed.jsonl", json_lines((0..ROWS).map(|id| row(id, name_of(id)))));
    let mut job = batch("mixed", MODULES).stderr(Stdio::null()).spawn().unwrap();
    while !sandbox.path("mixed.out").metadata().is_ok_and(|file| file.len() > 0) {
        assert!(job.try_wait().unwrap().is_none(), "the job wrote nothing");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    job.kill().and_then(|()| job.wait()).unwrap();
    Run::of(&mut batch("mixed", "--lora-modules a=b.safetensors"))
        .assert_refused(&["other settings", "--lora-modules"]);
    Run::of(&mut batch("mixed", MODULES)).assert_exit(0);
    assert_eq!(
        column(&parse_results(&sandbox.read("mixed.out")), "/settings/lora"),
        (0..ROWS).map(name_of).collect::<Value>()
    );

    for (name, flags) in
        NAMES.into_iter().zip(["--lora a.safetensors", "", "--lora b.safetensors:0.5", "--lora c.safetensors"])
    {
        let (job, ids) = (name.unwrap_or("none"), (0..ROWS).filter(|&id| name_of(id) == name));
        sandbox.write(&format!("{job}.jsonl"), json_lines(ids.clone().map(|id| row(id, None))));
        Run::of(&mut batch(job, flags)).assert_exit(0);
        assert!(
            ids.clone().count() > 2
                && ids
                    .into_iter()
                    .all(|id| sandbox.read(&format!("{job}/{id}.png")) == sandbox.read(&format!("mixed/{id}.png")))
        );
    }
}

#[test]
fn a_shuffled_job_that_is_killed_and_resumed_equals_four_jobs_apart() {
    check_killed_job(|sandbox, line| sandbox.command(&format!("{line} --device cpu")));
}

#[test]
#[ignore = "needs a build with nvcc"]
fn emulated_a_shuffled_job_that_is_killed_and_resumed_equals_four_jobs_apart() {
    check_killed_job(|sandbox, line| {
        let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/emulate"));
        command.arg(env!("CARGO_BIN_EXE_specflow")).args(line.split_whitespace()).args(["--device", "cuda"]);
        command.current_dir(sandbox.path("")).env("SPECFLOW_CACHE_DIR", sandbox.path("cache"));
        command
    });
}

#[test]
fn a_task_gets_its_own_adapter_from_the_manifest() {
    let sandbox = Sandbox::with_model();
    write_lora(&sandbox.path("model/controller"), &["q_proj", "down_proj"], 1, &sandbox.path("model/lake.safetensors"));
    let mut manifest: Value = serde_json::from_slice(&sandbox.read("model/specflow.json")).unwrap();
    manifest["task_loras"] = json!({"lake": "lake.safetensors:20"});
    sandbox.write("model/specflow.json", manifest.to_string());
    let room = with(quick_row(1), "level", "S.P.\nTTT.\nTTT.");
    sandbox.write("in.jsonl", json_lines([quick_row(0), room, with(quick_row(2), "lora", "maze")]));
    let run = |flags: &str| {
        parse_results(
            sandbox.run(&format!("batch -i in.jsonl -o - --device cpu {flags}")).assert_exit(1).stdout.as_bytes(),
        )
    };
    let (own, plain, merged) = (run("--model model"), run(""), run("--controller-lora model/lake.safetensors:20"));
    assert!(own[0]["thoughts"] == merged[0]["thoughts"] && own[0]["thoughts"] != plain[0]["thoughts"]);
    assert!(own[1]["thoughts"] == plain[1]["thoughts"] && own[1]["thoughts"] != merged[1]["thoughts"]);
    assert_errors(&own[2..], &[r#"no adapter "maze", only "lake""#]);
}
