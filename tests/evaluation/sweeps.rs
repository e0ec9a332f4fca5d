//! `sweep`: what it plans, and what it writes.

use clap::Parser;
use itertools::Itertools;
use serde_json::{Value, json};
use specflow::evaluation::sweep::{Axes, Plan};

use crate::sandbox::{Run, Sandbox, assert_fields, assert_in_order};

const PLOTS: [&str; 5] = ["accuracy", "latency", "flops", "kv-bytes", "kv-bytes-by-hop"];

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    axes: Axes,
}

fn labels(flags: &str) -> Vec<String> {
    let flags = Flags::parse_from(["sweep"].into_iter().chain(flags.split_whitespace()));
    Plan::new(&flags.axes).unwrap().variants().map(|variant| variant.label.clone()).collect()
}

fn sweep(sandbox: &Sandbox, flags: &str) -> Run {
    sandbox.run(&format!("sweep --device cpu --out out --count 2 --max-hops 4 {flags}"))
}

fn text(sandbox: &Sandbox, file: &str) -> String {
    String::from_utf8(sandbox.read(&format!("out/{file}"))).unwrap()
}

fn rows(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_str::<Value>(&text(sandbox, "results.json")).unwrap()["rows"].as_array().unwrap().clone()
}

#[test]
fn one_setting_is_varied_at_a_time_and_none_twice() {
    assert_eq!(
        labels("--steps 2,5,2 --mode text,specflow --model nano,models/nano"),
        ["defaults", "steps 2", "mode text", "model models/nano"]
    );
}

#[test]
fn a_grid_has_every_combination() {
    assert_eq!(labels("--grid"), ["defaults"]);
    assert_eq!(
        labels("--grid --steps 2,5 --guidance 1,2"),
        ["steps 2, guidance 1", "steps 2, guidance 2", "guidance 1", "guidance 2"]
    );
    assert_eq!(labels("--grid --block 4 --model nano,models/nano"), ["block 4", "model models/nano, block 4"]);
}

#[test]
fn a_sweep_writes_evals_figures_and_marks_what_is_untrained() {
    let sandbox = Sandbox::new();
    let run = sweep(&sandbox, "--size 3,2 --mode text");
    run.assert_prints(
        0,
        &["| defaults | maze | 2 |", "| 3 | 2/2 |", "yes", "| mode text |", "**no**", "for mode text"],
    );
    assert_eq!(run.stdout, text(&sandbox, "table.md"));

    let rows = rows(&sandbox);
    assert_eq!(rows.iter().map(|row| row["untrained"].as_array().unwrap().len()).collect_vec(), [0, 0, 1, 1]);
    let alone = sandbox.run("eval --task maze --size 3 --count 2 --max-hops 4 --json").json(0);
    for field in ["solved", "prefix_credit", "mean_hops", "mean_kv_bytes_by_hop"] {
        assert_eq!(rows[1][field], alone[field], "{field}");
    }
    let settings = json!({"schedule": "cosine", "steps": 5, "guidance": 4.0, "block": 8, "mode": "text"});
    assert_fields(&rows[3], json!({"model": "nano", "label": "mode text", "size": 3, "settings": settings}));
    for plot in PLOTS {
        assert_in_order(
            &text(&sandbox, &format!("{plot}.svg")),
            &["<svg", "defaults", "mode text (not trained)", "</svg>"],
        );
    }
}

#[test]
fn loras_are_tried_one_at_a_time() {
    // Planning only looks for the files.
    assert_eq!(labels("--lora src,docs:0.5 --steps 2"), ["defaults", "steps 2", "lora src", "lora docs:0.5"]);
    assert_eq!(labels("--grid --lora none,src --steps 2"), ["steps 2", "lora src, steps 2"]);
    assert_eq!(labels("--grid --controller-lora src"), ["controller-lora src"]);
}

#[test]
fn a_folder_is_swept_by_task_and_size_and_plotted_against_the_setting() {
    let sandbox = Sandbox::new();
    sandbox.write("levels/all.txt", "SFG\n\nSG\nFF\n\nGFS\n\n#####\n#S E#\n#####");
    sandbox.run("sweep levels --device cpu --out out --max-hops 1 --steps 10,2").assert_exit(0);
    let groups = rows(&sandbox)[..3].iter().map(|row| json!([row["task"], row["size"], row["count"]])).collect_vec();
    assert_eq!(json!(groups), json!([["maze", 2, 1], ["lake", 2, 1], ["lake", 3, 2]]));
    let plot = text(&sandbox, "flops-by-setting.svg");
    assert_in_order(&plot, &["lake: steps", "\n2\n", "\n5\n", "\n10\n", "size 2", "size 3"]);
}

#[test]
#[cfg(unix)]
fn a_models_name_stays_text() {
    let sandbox = Sandbox::with_model();
    std::fs::rename(sandbox.path("model"), sandbox.path("<b>|&*")).unwrap();
    sweep(&sandbox, "--size 3 --model nano,<b>|&*").assert_prints(0, &[r"| model \<b\>\|\&\* | maze |"]);
    assert_in_order(&text(&sandbox, "accuracy.svg"), &["model &lt;b&gt;|&amp;*"]);
    assert_eq!(rows(&sandbox)[1]["model"], "<b>|&*");
}

#[test]
fn levels_that_end_in_errors_are_shown_as_such_and_replaced_only_when_asked() {
    let sandbox = Sandbox::new();
    sweep(&sandbox, "--size 3 --max-model-len 16").assert_prints(1, &["0/2 (errors: 2)", "| - |", "first error"]);
    sweep(&sandbox, "--size 3").assert_refused(&["would replace", "results.json", "--overwrite"]);
    assert_fields(&rows(&sandbox)[0], json!({"solved": 0, "errors": 2}));
    sweep(&sandbox, "--size 3 --overwrite").assert_exit(0);
}

#[test]
fn a_bad_value_is_refused_before_any_work() {
    let sandbox = Sandbox::new();
    let many = (1..=17).join(",");
    for (flags, cause) in [
        ("--steps 5,0", "steps is 0"),
        ("--guidance nan", "guidance"),
        ("--block 5", "block"),
        ("--lora missing", "no LoRA at missing"),
        ("--task maze,room --size 2", "a room needs sides"),
        ("--model nano,./missing", "missing"),
        (&format!("--grid --steps {many} --guidance {many}"), "289 combinations, past the limit of 256"),
    ] {
        sweep(&sandbox, flags).assert_refused(&[cause]);
        assert!(!sandbox.path("out").exists(), "{flags}");
    }
    sandbox.write("out", "a file");
    sweep(&sandbox, "").assert_refused(&["cannot write to the folder"]);
}
