use std::fs;

use image::{Rgb, RgbImage};
use specflow::tasks::{MAX_FILE_BYTES, read_file, read_folder};
use tempfile::TempDir;

use crate::{LAKE, MAZE, ROOM, assert_refused, level};

const RECORD: &str = r#"{"meta": {"layout": ["SG"]}}"#;

fn folder_of(files: &[(&str, impl AsRef<[u8]>)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

#[test]
fn byte_order_marks_choose_the_encoding() {
    let text = format!("\u{feff}{}", MAZE.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<u8>>();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(read_file(&folder_of(&[("maze", bytes)]).path().join("maze")).unwrap(), [level(MAZE)]);
    }
}

#[test]
fn a_folder_is_read_in_order_and_its_other_files_are_listed() {
    let folder = folder_of(&[
        ("b/deep/lake.txt", LAKE),
        ("a.jsonl", &format!("{RECORD}\n\n{RECORD}\n")),
        ("LICENSE", "MIT License\n\nPermission is hereby granted"),
        ("README.md", &format!("# Levels\n\nFor example:\n\n{MAZE}")),
        ("notes.txt", "Row 1 is the top.\n...\nThese are the tests."),
        ("actions.json", "[\n  2,\n  3\n]"),
        ("vocabulary.json", "{\n\"merges\": [\n\"s\",\n\"t\"\n]}"),
        (".git/lake.txt", LAKE),
        (".hidden.txt", "SS"),
    ]);
    level(ROOM).draw().save(folder.path().join("c.png")).unwrap();
    RgbImage::from_pixel(64, 64, Rgb([240; 3])).save(folder.path().join("photo.png")).unwrap();
    let read = read_folder(folder.path()).unwrap();
    let expected = [("a.jsonl:1", "SG"), ("a.jsonl:3", "SG"), ("b/deep/lake.txt", LAKE), ("c.png", ROOM)];
    assert_eq!(read.levels, expected.map(|(name, text)| (name.to_owned(), level(text))));
    assert_eq!(
        read.skipped.join(" "),
        ".git .hidden.txt LICENSE README.md actions.json notes.txt photo.png vocabulary.json"
    );
    assert_eq!(read.unread.join(" "), "actions.json notes.txt photo.png vocabulary.json");
    assert_eq!(read_folder(&folder.path().join("a.jsonl")).unwrap().levels, read.levels[..2]);
    assert_refused(read_folder(&folder.path().join("notes.txt")), "notes.txt");
    assert_refused(read_folder(&folder.path().join("absent")), "absent");
}

#[test]
fn a_broken_level_stops_a_folder() {
    for broken in [
        "FF\nFG",
        "SFQG",
        "sfff\nfqfg",
        "Level 1\nSFF\nFG",
        "S\0F\0\n\0F\0G\0",
        "S.P\nTT",
        "#####\n#S E#",
        "desc = ['SF', 'FF']",
        "| Row 1 | @ | * |",
        "@ _\n# *",
        "2\n0 0\n1 1\n5 9",
        &RECORD[..20],
        &format!("{RECORD}\n{{\"meta\""),
    ] {
        assert_refused(read_folder(folder_of(&[("good.txt", LAKE), ("sub/bad.txt", broken)]).path()), "bad.txt: ");
    }
}

#[test]
fn a_broken_picture_of_tiles_stops_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let mut picture = level(LAKE).draw();
    image::imageops::replace(&mut picture, &RgbImage::new(8, 8), 16, 0);
    picture.save(folder.path().join("blotted.png")).unwrap();
    assert_refused(read_folder(folder.path()), "the cell at row 1, column 3");
}

#[test]
fn an_oversized_file_is_refused() {
    let folder = folder_of(&[("huge.txt", LAKE)]);
    let path = folder.path().join("huge.txt");
    fs::File::options().write(true).open(&path).unwrap().set_len(MAX_FILE_BYTES as u64 + 1).unwrap();
    assert_refused(read_file(&path), "huge.txt: the file is past the limit of 32 MiB");
}

#[test]
fn a_packed_file_is_named_for_what_it_is() {
    for (start, kind) in [(&b"\x1f\x8b\x08\0"[..], "a gzip file"), (b"PAR1\x15\x04", "a Parquet file")] {
        assert_refused(read_file(&folder_of(&[("levels", start)]).path().join("levels")), kind);
    }
}
