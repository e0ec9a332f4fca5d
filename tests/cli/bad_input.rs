//! Levels and flags that are refused.

use specflow::tasks::MAX_SIDE;

use crate::sandbox::{Run, Sandbox};

#[test]
fn a_broken_level_is_refused_with_its_cause() {
    let (sandbox, oversize) = (Sandbox::new(), format!("S{}G", "F".repeat(MAX_SIDE - 1)));
    for (text, cause) in [
        ("FFF\nFFG\n", "no start"),
        ("SFF\nSFG\n", "second start"),
        ("SFF\nFFF\n", "no goal"),
        ("SFF\nFF\nFFG\n", "line 2"),
        (&oversize, "limit of 64"),
        ("", "empty"),
    ] {
        sandbox.write("broken.txt", text);
        for line in ["solve broken.txt", "solve broken.txt --json", "eval broken.txt"] {
            sandbox.run(line).assert_refused(&["broken.txt", cause]);
        }
    }
}

#[test]
fn solve_takes_one_file_with_one_level() {
    let sandbox = Sandbox::new();
    sandbox.write("levels/two.txt", "SFG\n\nGFS\n");
    sandbox.run("solve levels/two.txt").assert_refused(&["2 levels", "eval"]);
    sandbox.run("solve levels").assert_refused(&["levels"]);
    sandbox.run("solve missing.txt").assert_refused(&["missing.txt"]);
    sandbox.run("solve").assert_refused(&["FILE"]);
}

#[test]
fn a_bad_flag_value_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for (flag, cause) in [
        ("--steps 0", "steps"),
        ("--steps 1000000", "steps"),
        ("--steps many", "steps"),
        ("--guidance nan", "guidance"),
        ("--guidance inf", "guidance"),
        ("--guidance -1", "guidance"),
        ("--block 0", "block"),
        ("--block 5", "block"),
        ("--bands 4,2", "bands"),
        ("--bands 0,8", "bands"),
        ("--block 4 --bands 2,8", "bands"),
        ("--schedule sine", "schedule"),
        ("--mode dream", "mode"),
        ("--device tpu", "device"),
        ("--max-hops 0", "hop"),
        ("--max-model-len 0", "tokens"),
        ("--max-model-len 8", "tokens"),
        ("--colour", "--colour"),
    ] {
        for command in ["solve", "eval"] {
            sandbox.run(&format!("{command} lake.txt {flag}")).assert_refused(&[cause]);
        }
    }
}

#[test]
fn too_little_memory_is_refused() {
    // The longest context allowed, for which nano needs about 690 GB.
    let run = Sandbox::new().run(&format!("solve lake.txt --max-model-len {}", 1 << 28));
    run.assert_refused(&["memory", "need", "free"]);
}

#[test]
fn cuda_without_a_gpu_is_refused() {
    let sandbox = Sandbox::new();
    Run::of(sandbox.command("solve lake.txt --device cuda").env("CUDA_VISIBLE_DEVICES", "")).assert_refused(&["CUDA"]);
}

#[test]
fn the_help_names_every_built_in_model() {
    let help = Sandbox::new().run("solve --help").stdout;
    let flag = help.split_once("--model <").unwrap().1.split_once("--").unwrap().0;
    for model in std::fs::read_dir("models").unwrap() {
        assert!(flag.contains(model.unwrap().file_name().to_str().unwrap()), "{flag}");
    }
}
