//! Rows that write a picture.

use super::*;
use crate::sandbox::Run;
use crate::support::test_file;

fn edit_row(id: usize, output: &str) -> Value {
    json!({"custom_id": id, "images": ["pictures/source.png"], "prompt": "red", "output": output, "seed": 3})
}

#[test]
fn an_edit_writes_what_the_edit_command_does_and_only_inside_its_folder() {
    let outputs = ["a/b.png", "./A/b.png", "../escaped.png", "/escaped.png", "c.txt", "source.png"];
    let sandbox = sandbox_with(outputs.iter().enumerate().map(|(id, output)| edit_row(id, output)));
    let source = std::fs::read(test_file("fixtures/pictures/aligned.png")).unwrap();
    sandbox.write("pictures/source.png", &source);
    let model = test_file("fixtures/edit").canonicalize().unwrap();
    let run = |line: &str| {
        let mut command = sandbox.command(&format!("{line} --steps 2 --no-resize --max-model-len 1024"));
        Run::of(command.arg("--model").arg(&model))
    };
    run(&format!("{BATCH} --out pictures")).assert_exit(1);
    run("edit --image pictures/source.png -p red -o alone.png --seed 3 --device cpu").assert_exit(0);

    let results = results(&sandbox);
    assert_eq!(sandbox.read(results[0]["output"].as_str().unwrap()), sandbox.read("alone.png"));
    assert_errors(
        &results[1..],
        &["an earlier row has the output", "inside --out", "inside --out", ".png", "own pictures"],
    );
    assert!(results[0]["picture_hashes"]["pictures/source.png"].is_string());
    assert!(!sandbox.path("escaped.png").exists() && sandbox.read("pictures/source.png") == source);
}

#[cfg(unix)]
#[test]
fn an_edit_needs_a_folder_and_does_not_follow_a_link_out_of_it() {
    let sandbox = sandbox_with([edit_row(0, "link/a.png")]);
    std::os::unix::fs::symlink("..", sandbox.path("link")).unwrap();
    for (flag, cause) in [("", "an edit needs --out"), ("--out .", "inside --out")] {
        let run = sandbox.run(&format!("{BATCH} --dry-run {flag}"));
        assert_errors(&parse_results(run.assert_exit(1).stdout.as_bytes()), &[cause]);
    }
}
