//! Pictures of levels in the commands.

use image::RgbImage;
use serde_json::{Value, json};
use specflow::backend::DeviceId;
use specflow::engine::{Engine, Limits, Mode, Model, Pictures};
use specflow::flow::Schedule;
use specflow::solver::{FlowOverrides, Overrides, Problem, Report};
use specflow::tasks::{Dice, Ends, Reading, read_folder};

use crate::drawing::{self, GYM, PLAIN};
use crate::sandbox::{Sandbox, assert_fields};
use crate::{LAKE, MAZE, RED, level};

fn save(sandbox: &Sandbox, name: &str, picture: &RgbImage) {
    sandbox.write(name, "");
    picture.save(sandbox.path(name)).unwrap();
}

fn screenshot() -> RgbImage {
    drawing::with_margin(&drawing::lake(&level(LAKE), &GYM), &mut Dice::new([0; 4]))
}

#[test]
fn solve_says_what_it_read_and_draws_the_route_on_the_picture() {
    let sandbox = Sandbox::new();
    save(&sandbox, "shot.png", &screenshot());
    let report = sandbox.run("solve shot.png --json --out run").json(0);
    assert_eq!(report["reading"], json!({"level": LAKE, "read_by_code": true, "model_saw": "tiles"}));
    let route = image::open(sandbox.path("run/route.png")).unwrap().to_rgb8();
    let Reading { level, grid, .. } = Reading::of(&screenshot(), Ends::default()).unwrap();
    assert_eq!(route.dimensions(), screenshot().dimensions());
    assert_eq!(json!(level.read_route_on(&route, grid)), report["plan"]);
    sandbox.run("solve shot.png").assert_prints(0, &["code read it", "its own tiles", "solved"]);
}

#[test]
fn a_start_is_named_by_a_flag_or_in_a_row() {
    let (sandbox, mut picture) = (Sandbox::new(), PLAIN.walls(&level(MAZE), &[]));
    PLAIN.mark(&mut picture, &level(MAZE), RED, [0, 160, 0]);
    save(&sandbox, "maze.png", &picture);
    sandbox.run("solve maze.png").assert_refused(&["row 1, column 1", "`start`"]);
    sandbox.run("solve lake.txt --start 1,1").assert_refused(&["only for a picture"]);
    assert_eq!(sandbox.run("solve maze.png --start 1,1 --max-hops 1 --json").json(1)["reading"]["level"], MAZE);
    assert_eq!(sandbox.run("eval maze.png --goal 3,4 --max-hops 1 --json").json(0)["pictures_read"], 1);

    let row =
        |id: u8, name: &str, value: Value| json!({"custom_id": id, "image": "maze.png", "max_hops": 1, name: value});
    let rows = [row(0, "start", json!([1, 1])), row(1, "level", json!(MAZE))];
    sandbox.write("in.jsonl", rows.map(|row| format!("{row}\n")).concat());
    sandbox.run("batch -i in.jsonl -o out.jsonl --device cpu").assert_exit(0);
    let results = String::from_utf8(sandbox.read("out.jsonl")).unwrap();
    assert_eq!(results.lines().count(), 2);
    for result in results.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        assert_fields(&result["reading"], json!({"level": MAZE, "read_by_code": result["custom_id"] == 0}));
    }
}

#[test]
fn a_data_sets_picture_and_text_are_one_level() {
    let sandbox = Sandbox::new();
    save(&sandbox, "set/img/0.png", &screenshot());
    sandbox.write("set/table/0.txt", LAKE);
    save(&sandbox, "set/1.png", &drawing::dotted(&level(MAZE)));
    save(&sandbox, "set/1_solution.png", &RgbImage::new(8, 8));
    sandbox.write("set/1.txt", MAZE);
    sandbox.write("set/2.txt", "SFG");
    sandbox.write("set/path.json", "{}");
    let folder = read_folder(&sandbox.path("set")).unwrap();
    assert_eq!(folder.levels.iter().map(|entry| &entry.0).collect::<Vec<_>>(), ["1.png", "2.txt", "img/0.png"]);

    let eval = |code| sandbox.run("eval set --max-hops 1 --json").json(code);
    let expected = json!({"count": 3, "pictures_read": 2, "repeated": [], "unread": [], "skipped": ["1_solution.png", "path.json"]});
    assert_fields(&eval(0), expected);
    sandbox.write("set/table/0.txt", "SG");
    assert!(eval(1)["failures"][2]["error"].as_str().unwrap().contains("another level"));
}

#[test]
fn a_model_that_reads_any_picture_gets_the_picture_itself() {
    let mut model = Model::nano().unwrap().without_controller();
    model.manifest.pictures = Pictures::Any;
    model.manifest.image_prompts.insert("lake".into(), "Join the red square to the green cell.".into());
    let mut overrides = Overrides { mode: Some(Mode::Image), ..Overrides::default() };
    overrides.flow = FlowOverrides { schedule: Some(Schedule::Fixed), steps: Some(1), ..overrides.flow };
    let (lake, prompt) = (level(LAKE), Some("Draw a red line."));
    let problem = Problem::picture(screenshot(), prompt, &model.manifest, &overrides).unwrap();
    assert!(problem.request().picture == screenshot() && problem.request().query == "Draw a red line.");

    // No model here can draw on such a picture, so the drawing is put into another episode's outcome.
    let tiles = Problem::level(lake.clone(), None, &model.manifest, &overrides).unwrap();
    let device = DeviceId::Cpu.open().unwrap();
    let mut engine = Engine::load(&device, &model, Limits::default()).unwrap();
    let mut outcome = engine.run(tiles.request(), |_| {}).unwrap();
    let (plan, grid) =
        (["D", "D", "R", "R", "R"].map(String::from), Reading::of(&screenshot(), Ends::default()).unwrap().grid);
    outcome.picture = lake.draw_route_on(&screenshot(), grid, &plan).into();
    let report = Report::new(&problem, &outcome, engine.platform());
    assert!(report.succeeded() && report.plan == plan);

    let unreadable = RgbImage::new(64, 48);
    let problem =
        Problem::known_picture(lake.clone(), unreadable.clone(), prompt, &model.manifest, &overrides).unwrap();
    assert!(problem.request().picture == unreadable && problem.level == Some(lake));
    assert!(problem.warnings.iter().any(|warning| warning.contains("grid was not found")));
}
