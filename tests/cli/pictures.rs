//! Pictures and prompts, for a model that knows only its own tiles and tasks.

use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use specflow::tasks::Task;

use crate::sandbox::{Sandbox, golden};

fn with_pictures() -> Sandbox {
    let (sandbox, tiles) = (Sandbox::new(), image::load_from_memory(&golden("lake4.png")).unwrap().to_rgb8());
    let save = |name, picture: &RgbImage| picture.save(sandbox.path(name)).unwrap();
    save("lake.png", &tiles);
    save("lake.jpg", &tiles);
    save("large.png", &imageops::resize(&tiles, 256, 256, FilterType::Nearest));
    save("large.jpg", &imageops::resize(&tiles, 150, 150, FilterType::CatmullRom));
    save("foreign.png", &RgbImage::from_fn(64, 64, |x, y| Rgb([4 * x as u8, 4 * y as u8, 128])));
    sandbox
}

#[test]
fn a_picture_of_tiles_is_solved_and_judged_as_its_level() {
    let sandbox = with_pictures();
    for file in ["lake.png", "lake.jpg", "large.png", "large.jpg"] {
        let line = format!("solve {file} --json");
        for run in [sandbox.run(&line), sandbox.ask(&line, Task::Lake.query())] {
            run.assert_solves_the_lake();
            assert_eq!(run.stderr, "");
        }
    }
}

#[test]
fn another_wording_of_the_task_is_taken_as_it_is() {
    let run = with_pictures().ask("solve large.png --json", "Please solve this level.");
    run.assert_solves_the_lake();
    assert_eq!(run.stderr, "");
}

#[test]
fn a_foreign_picture_is_refused() {
    let sandbox = with_pictures();
    sandbox.run("solve foreign.png").assert_refused(&["only solves levels", "not a picture of a level"]);
    sandbox
        .ask("solve foreign.png", Task::Maze.query())
        .assert_refused(&["only solves levels", "not a picture of a level"]);
}

#[test]
fn a_cut_off_picture_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("cut.png", &golden("lake4.png")[..100]);
    sandbox.run("solve cut.png").assert_refused(&["cut.png"]);
}

#[test]
fn a_question_is_refused() {
    let sandbox = with_pictures();
    for line in ["solve lake.png --question", "solve lake.txt --question"] {
        sandbox.ask(line, "How many holes are there?").assert_refused(&["question"]);
    }
}

#[test]
fn a_level_is_solved_whatever_the_words_of_its_prompt() {
    for prompt in ["Solve it, in as many steps as needed", "Löse das."] {
        Sandbox::new().ask("solve lake.txt --json", prompt).assert_solves_the_lake();
    }
}
