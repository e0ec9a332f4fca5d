//! The files that commands write.

use std::fs;
use std::io::Cursor;

use image::AnimationDecoder;
use image::codecs::gif::GifDecoder;
use safetensors::SafeTensors;

use crate::sandbox::{Sandbox, golden};
use crate::support::{Tolerance, tensor, test_file};

const HOPS: usize = 3;

fn solved_into_out() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run("solve lake.txt --json --out runs/out").assert_solves_the_lake();
    sandbox
}

fn files(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("runs/out")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_hop_is_in_the_pictures_the_strip_and_the_animation() {
    let sandbox = solved_into_out();
    assert_eq!(
        files(&sandbox),
        ["animation.gif", "film-strip.png", "hop-000.png", "hop-001.png", "hop-002.png", "workspaces.safetensors"]
    );
    let open = |name: &str| image::open(sandbox.path("runs/out").join(name)).unwrap().to_rgb8();
    let (first, strip) = (open("hop-000.png"), open("film-strip.png"));
    assert_eq!(first, image::load_from_memory(&golden("lake4.png")).unwrap().to_rgb8());
    assert_ne!(first, open("hop-002.png"));
    assert!(strip.len() > HOPS * first.len());
    let animation = GifDecoder::new(Cursor::new(sandbox.read("runs/out/animation.gif"))).unwrap();
    assert_eq!(animation.into_frames().collect_frames().unwrap().len(), HOPS);
}

#[test]
fn each_step_can_be_shown_and_changes_no_result() {
    let (sandbox, plain) = (Sandbox::new(), solved_into_out());
    sandbox.run("solve lake.txt --json --out runs/out --each-step").assert_solves_the_lake();
    assert!(sandbox.read("runs/out/workspaces.safetensors") == plain.read("runs/out/workspaces.safetensors"));
    let animation = GifDecoder::new(Cursor::new(sandbox.read("runs/out/steps.gif"))).unwrap();
    assert_eq!(animation.into_frames().collect_frames().unwrap().len(), 5 * (HOPS - 1));
    sandbox.run("solve lake.txt --json --out runs/out --overwrite").assert_solves_the_lake();
    assert_eq!(files(&sandbox), files(&plain));
}

#[test]
fn eval_keeps_each_failed_level_with_its_film_strip() {
    let sandbox = Sandbox::new();
    sandbox.write("levels/far.txt", "SFFFFFFFFG");
    sandbox.write("levels/near.txt", golden("lake4.txt"));
    assert_eq!(sandbox.run("eval levels --max-hops 3 --out kept --json").json(0)["solved"], 1);
    assert_eq!(sandbox.read("kept/levels/0000-far_txt.txt"), b"SFFFFFFFFG\n");
    assert!(image::open(sandbox.path("kept/film-strips/0000-far_txt.png")).is_ok());
    assert_eq!(sandbox.run("eval kept/levels --max-hops 1 --json").json(0)["count"], 1);
    sandbox.run("eval levels --out kept").assert_refused(&["earlier run"]);
}

#[test]
fn workspaces_match_the_golden_file() {
    let sandbox = solved_into_out();
    let files = [sandbox.path("runs/out/workspaces.safetensors"), test_file("golden/lake4.safetensors")];
    let bytes = files.each_ref().map(|file| fs::read(file).unwrap());
    let [found, expected] = bytes.each_ref().map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert_eq!(found.len(), HOPS);
    for name in (0..HOPS).map(|hop| format!("workspace.{hop}")) {
        assert_eq!(found.tensor(&name).unwrap().shape(), expected.tensor(&name).unwrap().shape());
        Tolerance { worst: 2e-3, rms: 1e-4 }.check(&name, &tensor(&files[0], &name), &tensor(&files[1], &name));
    }
}

#[test]
fn a_shorter_episode_replaces_a_longer_one_only_when_asked_and_leaves_other_files() {
    let sandbox = solved_into_out();
    sandbox.write("runs/out/notes.txt", "mine");
    sandbox.run("solve runs/out/hop-000.png --out runs/out").assert_refused(&["would replace", "--overwrite"]);
    sandbox.run("solve lake.txt --max-hops 1 --out runs/out --overwrite").assert_exit(1);
    assert_eq!(
        files(&sandbox),
        ["animation.gif", "film-strip.png", "hop-000.png", "notes.txt", "workspaces.safetensors"]
    );
}

#[test]
fn whoever_may_read_the_pictures_may_read_the_workspaces() {
    let sandbox = solved_into_out();
    let permissions = |name: &str| fs::metadata(sandbox.path("runs/out").join(name)).unwrap().permissions();
    assert_eq!(permissions("workspaces.safetensors"), permissions("hop-000.png"));
}

#[test]
fn a_file_in_the_folders_place_is_refused() {
    Sandbox::new().run("solve lake.txt --out lake.txt").assert_refused(&["folder", "lake.txt"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_folder_that_takes_no_files_is_refused_before_the_episode() {
    // Root ignores permissions, but nobody can create a file here.
    Sandbox::new().run("solve lake.txt --out /proc").assert_refused(&["/proc"]);
}

#[test]
fn a_trace_replaces_only_an_earlier_trace() {
    let sandbox = Sandbox::new();
    sandbox.run("solve lake.txt --trace lake.txt").assert_refused(&["lake.txt", "not an earlier trace"]);
    assert_eq!(sandbox.read("lake.txt"), golden("lake4.txt"));
    sandbox.run("solve missing.txt --trace trace.json").assert_refused(&["missing.txt"]);
    assert_eq!(sandbox.path("").read_dir().unwrap().count(), 1);
    sandbox.write("trace.json", "");
    for _ in 0..2 {
        sandbox.run("solve lake.txt --max-hops 1 --trace trace.json").assert_exit(1);
    }
    sandbox.write("in.jsonl", r#"{"custom_id": 1, "level": "SG", "max_hops": 1}"#);
    sandbox
        .run("batch -i in.jsonl -o out.jsonl --device cpu --trace out.jsonl")
        .assert_refused(&["not an earlier trace"]);
    assert!(sandbox.read("out.jsonl").starts_with(br#"{"custom_id":1,"#));
}

#[test]
#[cfg(unix)]
fn a_data_set_gets_over_a_full_disk() {
    let (sandbox, line) = (Sandbox::new(), "dataset --size 4 --count 30 --out data");
    let script = format!("trap '' XFSZ; ulimit -f 2; exec \"$0\" {line}");
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", &script, env!("CARGO_BIN_EXE_specflow")]).current_dir(sandbox.path(""));
    crate::sandbox::Run::of(&mut limited).assert_refused(&["cannot write a data set"]);
    sandbox.run(line).assert_exit(0);
    assert!(sandbox.path("data/hops.jsonl").exists() && sandbox.path("data").read_dir().unwrap().count() == 2);
}
