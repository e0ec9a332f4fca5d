use proptest::prelude::*;
use serde_json::json;
use specflow::tasks::{Level, MAX_SIDE, Task};

use crate::{LAKE, MAZE, ROOM, any_level, assert_refused, generated, level, seeded};

fn letters(level: &Level) -> Vec<Vec<char>> {
    level.to_string().lines().map(|row| row.chars().collect()).collect()
}

fn positions(rows: &[Vec<char>], letter: char) -> Vec<[usize; 2]> {
    let all = (0..rows.len()).flat_map(|row| (0..rows[row].len()).map(move |col| [row, col]));
    all.filter(|&[row, col]| rows[row][col] == letter).collect()
}

fn as_table(lake: &Level) -> String {
    let mut text = format!("| |{}\n", (1..=lake.cols()).map(|col| format!(" Col {col} |")).collect::<String>());
    for (number, row) in (1..).zip(letters(lake)) {
        let symbols = row.iter().map(|&letter| [" @ |", " _ |", " # |", " * |"]["SFHG".find(letter).unwrap()]);
        text += &format!("| Row {number} |{}\n", symbols.collect::<String>());
    }
    text
}

fn as_bitmasks(maze: &Level) -> String {
    let rows = letters(maze);
    let mut text = format!("{}\n", maze.rows());
    for [y, x] in ['S', 'E'].map(|letter| positions(&rows, letter)[0]) {
        text += &format!("{} {}\n", y / 2, x / 2);
    }
    for y in (1..rows.len()).step_by(2) {
        for x in (1..rows.len()).step_by(2) {
            let around = [rows[y - 1][x], rows[y + 1][x], rows[y][x - 1], rows[y][x + 1]];
            text += &format!("{} ", (0..4).map(|bit| u8::from(around[bit] == '#') << bit).sum::<u8>());
        }
        text += "\n";
    }
    text
}

fn as_description(lake: &Level) -> String {
    let places = |letter| {
        let place = |[row, col]: [usize; 2]| format!("Row {}, Column {}", row + 1, col + 1);
        positions(&letters(lake), letter).into_iter().map(place).collect::<Vec<_>>().join("; ")
    };
    let holes = match &*places('H') {
        "" => "There is no holes in this map".into(),
        holes => format!("The hole(s) are at: {holes}"),
    };
    let (rows, cols, start, goal) = (lake.rows(), lake.cols(), places('S').to_lowercase(), places('G'));
    format!("This is a {rows}x{cols} map.\nThe player is at: {start};\n{holes};\nThe goal is at: {goal}.")
}

fn as_record(level: &Level) -> String {
    let rows = letters(level);
    let [row, col] = positions(&rows, 'S')[0];
    let meta = match level.task() {
        Task::Lake => json!({"level": level.rows(), "start_pos": row * level.cols() + col, "layout": rows}),
        _ => json!({"level": level.rows(), "start_pos": [row, col],
                    "printer_pos": positions(&rows, 'P')[0], "table_pos": positions(&rows, 'T')}),
    };
    json!({"input_state": [], "meta": meta}).to_string()
}

/// The level in every format that can hold it.
fn spellings(level: &Level) -> Vec<String> {
    let text = level.to_string();
    let rows: Vec<&str> = text.lines().collect();
    let separated = |separator: &str| {
        let row = |row: &&str| row.chars().map(String::from).collect::<Vec<_>>().join(separator) + "\n";
        rows.iter().map(row).collect::<String>()
    };
    let mut all = vec![format!("{rows:?}"), format!("desc = {rows:#?}"), format!("{:?}", letters(level))];
    all.extend(["", " ", ",", ", ", ";", "\t"].map(separated));
    let is_square = level.rows() == level.cols();
    match level.task() {
        Task::Lake => all.extend([as_table(level), as_record(level), as_description(level)]),
        Task::Maze if is_square => all.push(as_bitmasks(level)),
        Task::Room if is_square => all.push(as_record(level)),
        _ => {}
    }
    all
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn every_format_gives_the_level_back_however_it_is_saved(original in any_level()) {
        for text in spellings(&original) {
            let line_ends = ["\n", "\r\n", "\r", " \t\n", "\n   ", "\n\n"].map(|end| text.replace('\n', end));
            let others = [format!("\u{feff}\n\n{text}\n\n"), text.trim_end().to_owned(), text.to_lowercase()];
            for saved in line_ends.iter().chain(&others) {
                prop_assert_eq!(&level(saved), &original, "{:?}", saved);
            }
        }
    }

    #[test]
    fn one_text_holds_levels_of_every_format(originals in prop::collection::vec(any_level(), 1..5)) {
        let texts: Vec<String> = originals.iter().flat_map(spellings).collect();
        let expected: Vec<Level> = originals.iter().flat_map(|l| vec![l.clone(); spellings(l).len()]).collect();
        prop_assert_eq!(Level::parse_all(&texts.join("\n\n")).unwrap(), expected);
    }

    #[test]
    fn prose_around_a_level_is_set_apart(original in any_level()) {
        for text in spellings(&original) {
            for (above, below) in [("Level 1\n", ""), ("# My level\n\n", "\n\nSolve it, please."), ("Уровень\n```text\n", "\n```\nThanks")] {
                let (levels, prose) = Level::parse_with_prose(&format!("{above}{}{below}", text.trim_end())).unwrap();
                prop_assert_eq!(&levels[..], std::slice::from_ref(&original));
                prop_assert!(prose.starts_with(above.lines().next().unwrap()) && prose.ends_with(below.lines().last().unwrap_or("")));
            }
        }
    }

    #[test]
    fn a_row_that_shares_its_line_is_never_dropped(original in any_level()) {
        for text in spellings(&original) {
            for (before, after) in [("```", "```"), ("Solve this: ", ""), ("Solve this ", ""), ("", " and solve it"), ("", " # last row")] {
                let text = format!("{before}{}{after}", text.trim_end());
                match Level::parse_all(&text) {
                    Ok(levels) => prop_assert_eq!(&levels[..], std::slice::from_ref(&original), "{}", text),
                    Err(error) => prop_assert!(before != "```", "{}: {}", text, error),
                }
            }
        }
    }

    #[test]
    fn a_marked_solution_is_open_floor(maze in generated(Task::Maze)) {
        prop_assert_eq!(level(&maze.to_string().replace(' ', "X")), maze);
    }
}

/// Whatever parses must survive its own canonical text, and a refusal must say where.
fn check_outcome(text: &str) {
    match Level::parse_all(text) {
        Ok(levels) => levels.iter().for_each(|parsed| assert_eq!(&level(&parsed.to_string()), parsed)),
        Err(error) => {
            let message = error.to_string();
            assert!(["line ", "not text", "there is no level"].iter().any(|s| message.starts_with(s)), "{message}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn arbitrary_text_is_read_or_refused(text in r#"\PC{0,30}|([SFHG.PT#E@*_ ,|'"\[\]{}0-3\n]|Row |Col ){0,40}"#) {
        check_outcome(&text);
    }

    #[test]
    fn damaged_text_is_read_or_refused(
        original in any_level(),
        [format, place] in any::<[prop::sample::Index; 2]>(),
        removed in 0..12usize,
        inserted in r#"[SFG#ET ,|'"\[\]0-9\né-]{0,3}"#,
    ) {
        let mut text = format.get(&spellings(&original)).clone();
        let start = place.index(text.len());
        text.replace_range(start..text.len().min(start + removed), &inserted);
        check_outcome(&text);
    }
}

#[test]
fn canonical_text_is_kept() {
    for (text, task, size) in [(LAKE, Task::Lake, (3, 4)), (MAZE, Task::Maze, (2, 3)), (ROOM, Task::Room, (3, 4))] {
        let parsed = level(text);
        assert_eq!((parsed.to_string().as_str(), parsed.task(), (parsed.rows(), parsed.cols())), (text, task, size));
    }
    assert_eq!(level(&format!("S{}G", "F".repeat(MAX_SIDE - 2))).cols(), MAX_SIDE);
}

#[test]
fn a_stray_blank_line_is_ignored_when_neither_half_is_a_level() {
    for text in [LAKE, MAZE, ROOM] {
        assert_eq!(level(&text.replacen('\n', "\n \n", 1)), level(text));
    }
}

#[test]
fn pasted_code_and_markdown_are_read() {
    for text in [
        "gym.make('FrozenLake-v1', desc=['SF', 'HG'], is_slippery=False)",
        "\"2x2\": [\n  \"SF\",\n  \"HG\",\n],",
        "[[b'S' b'F']\n [b'H' b'G']]",
        "```text\nSF\nHG\n```",
        "[“SF”, “HG”]",
        "\"S\",\"F\",\n\"H\",\"G\",\n,,",
        "| | Col 1 | Col 2 |\n|---|:-:|---|\n| Row 1 | @ | _ |\n| Row 2 | # | * |",
        ",Col1,Col2\nRow1,@,_\nRow2,#,*",
    ] {
        assert_eq!(level(text).to_string(), "SF\nHG\n", "{text}");
    }
}

#[test]
fn mistakes_are_named_with_their_line() {
    let room = |meta: &str| format!("\n{{\"meta\": {{\"start_pos\": [0, 0], {meta}}}}}");
    let table = |rows: &str| format!("| | Col 1 | Col 2 |\n| Row 1 | @ | * |\n{rows}");
    for (text, cause) in [
        (" \n", "the text is empty"),
        ("S\0F\0G\0", "zero bytes"),
        ("\nFF\nFG", "line 2: the lake has no start"),
        ("SF\nFG\n\nFF\nFG", "line 4: the lake has no start (a blank line ends a level)"),
        ("SF\nSG", "line 2: a second start (the first is in line 1)"),
        ("SF\nFH", "line 1: the lake has no goal"),
        ("S.\nTT", "line 1: the room has no printer"),
        ("S.\n.P", "line 1: the room has no table"),
        ("SP\nTP", "line 2: a second printer"),
        ("SFF\nFG", "line 2: ragged rows"),
        ("SF\nQG", "line 2: unknown character 'Q'"),
        ("Hello there", "there is no level"),
        ("Solve: FQF\nSFF\nFFG", "line 1: this may be a row"),
        ("SFF\nFFG\nOOO", "line 3: this may be a row"),
        ("This is a 2x2 map.\nThe player is at: row 3, column 1;", "line 2: row 3, column 1 is outside"),
        ("This is a 2x2 map.\nThe player is at: row 1, column 1;", "line 1: the description ends before the hole"),
        (&"F".repeat(2 << 20), "line 1: it is past the limit of 1 MiB"),
        (&"F\n".repeat(2 << 20), "line 1048577: the text is past the limit"),
        ("S,,F\n,F,G", "line 1: a cell is empty"),
        ("SFF,FHF,FFG", "line 1: only some cells are separated"),
        ("S  P\n  TT", "line 1: only some cells are separated"),
        (&format!("S{}G", "F".repeat(63)), "line 1: a side of 65 cells is past the limit of 64"),
        (&format!("S\n{}G", "F\n".repeat(63)), "line 1: a side of 65 cells"),
        ("####\n#SE#\n####", "line 1: a maze needs an odd number"),
        ("### #\n#S E#\n#####", "line 1, column 4: the maze's outer wall has a gap"),
        ("#####\n#SE #\n#####", "line 2, column 3: S or E lies between cells"),
        ("#######\n#S # E#\n#######", "line 2, column 4: a wall fills a cell"),
        ("#####\n#S#E#\n#   #\n# # #\n#####", "line 3, column 3: a wall ends without a #"),
        ("#####\n#S.E#\n#####", "line 2: unknown character '.'"),
        ("['SF',\n'FG'", "line 1: the list is not closed"),
        ("[['SF', 'FG']]", "line 1: an inner list must be one row's letters"),
        ("['SG'] ['GS']", "line 1: put each list on a line of its own"),
        ("[]", "line 1: the list has no rows"),
        (&table("| Row 3 | _ | _ |"), "line 3: expected `Row 2`"),
        (&table("| Rwo 2 | _ | _ |"), "line 3: expected `Row 2`"),
        (&table("| Row 2 | _ |"), "line 3: ragged rows"),
        (&table("| Row 2 | _ | ? |"), "line 3: unknown character"),
        ("| Row 1 | @ | * |", "line 1: the table's header lacks `Col 1`"),
        ("99999999999\n0 0\n1 1", "line 1: a side of 99999999999 cells"),
        ("2\n0 0\n2 1\n5 9\n6 10", "line 3: the goal is outside"),
        ("2\n0 0\n0 0\n5 9\n6 10", "line 3: the goal is on the start"),
        ("2\n0 0\n1 1\n5 9", "line 4: the maze ends before"),
        ("2\n0 0\n1 1\n13 9\n6 10", "line 4: cell 1 and its neighbour disagree"),
        ("2\n0 0\n1 1\n4 9\n6 10", "line 4: the maze's outer wall has a gap"),
        ("2\n0 0\n1 1\n5 9\n6 26", "line 5: 26 is not a wall mask"),
        ("\n{\"meta\": ", "line 2: not a Visual Planning record"),
        (r#"{"meta": {"start_pos": 1, "layout": ["SG"]}}"#, "line 1: `start_pos` is not where"),
        (&room(r#""level": 100000000000"#), "line 2: a side of 100000000000 cells"),
        (&room(r#""level": 3, "printer_pos": [0, 3]"#), "line 2: [0, 3] is outside"),
        (&room(r#""level": 3, "printer_pos": [0, 0]"#), "line 2: two things stand on [0, 0]"),
        (&room(r#""level": 3, "printer_pos": [0, 1]"#), "line 2: the room has no table"),
    ] {
        assert_refused(Level::parse_all(text), cause);
    }
}
