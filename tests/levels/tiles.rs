use image::codecs::jpeg::JpegEncoder;
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use proptest::prelude::*;
use safetensors::SafeTensors;
use specflow::picture;
use specflow::tasks::{Level, MAX_SIDE, Task, read_file};

use crate::{LAKE, ROOM, any_level, assert_refused, level, seeded};

pub const GOLDEN: [&str; 4] = ["maze5", "maze8", "lake4", "room5"];
pub const FILTERS: [FilterType; 4] =
    [FilterType::Nearest, FilterType::Triangle, FilterType::CatmullRom, FilterType::Lanczos3];

pub fn golden(name: &str) -> Level {
    level(&std::fs::read_to_string(format!("tests/golden/{name}.txt")).unwrap())
}

fn enlarge(picture: &RgbImage, factor: f32, filter: FilterType) -> RgbImage {
    let [width, height] = [picture.width(), picture.height()].map(|side| (side as f32 * factor).round() as u32);
    imageops::resize(picture, width, height, filter)
}

pub fn compress(picture: &RgbImage, quality: u8) -> RgbImage {
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, quality).encode_image(picture).unwrap();
    picture::decode(&bytes).unwrap()
}

#[test]
fn levels_are_drawn_as_the_model_learnt_them() {
    for name in GOLDEN {
        assert_eq!(golden(name).draw(), picture::open(format!("tests/golden/{name}.png")).unwrap(), "{name}");
    }
}

#[test]
fn the_largest_levels_are_read_back() {
    for task in Task::ALL {
        let original = Level::generate(task, MAX_SIDE, 0, 0).unwrap();
        assert_eq!(Level::from_picture(&original.draw()).unwrap(), original);
    }
}

#[test]
fn jpegs_with_subsampled_colour_are_read_back() {
    for (file, name) in [("room5-q75.jpg", "room5"), ("lake4-turned.jpg", "lake4")] {
        assert_eq!(read_file(format!("tests/fixtures/{file}").as_ref()).unwrap(), [golden(name)]);
    }
}

/// What the controller saw at a hop of a golden episode.
pub fn workspace(name: &str, hop: usize) -> Option<RgbImage> {
    let bytes = std::fs::read(format!("tests/golden/{name}.safetensors")).unwrap();
    let planes = SafeTensors::deserialize(&bytes).unwrap().tensor(&format!("workspace.{hop}")).ok()?;
    let (height, width, (values, _)) = (planes.shape()[1], planes.shape()[2], planes.data().as_chunks());
    Some(RgbImage::from_fn(width as u32, height as u32, |x, y| {
        let value = |channel: usize| f32::from_le_bytes(values[(channel * height + y as usize) * width + x as usize]);
        Rgb([0, 1, 2].map(|channel| ((value(channel) + 1.0) * 127.5).round() as u8))
    }))
}

#[test]
fn only_the_first_hop_of_an_episode_is_a_level() {
    for name in GOLDEN {
        assert_eq!(Level::from_picture(&workspace(name, 0).unwrap()).unwrap(), golden(name));
        assert_refused(Level::from_picture(&workspace(name, 1).unwrap()), "later hop");
        for picture in (2..).map_while(|hop| workspace(name, hop)) {
            assert!(Level::from_picture(&picture).is_err(), "{name}");
        }
    }
}

#[test]
fn foreign_pictures_are_refused() {
    let flat = [0, 128, 228, 240, 255].map(|grey| RgbImage::from_pixel(64, 64, Rgb([grey; 3])));
    let noise = RgbImage::from_fn(96, 64, |x, y| Rgb([3, 5, 7].map(|c| ((x * 97 + y * 31 + c).pow(2) % 251) as u8)));
    let gradient = RgbImage::from_fn(256, 256, |x, y| Rgb([x as u8, y as u8, 128]));
    for picture in flat.into_iter().chain([noise, gradient, RgbImage::new(0, 0), RgbImage::new(1, 900)]) {
        assert_refused(Level::from_picture(&picture), "not a picture of a level");
    }
}

#[test]
fn tiles_that_make_no_level_are_refused() {
    let with_first_tile_of = |source: &str, target: &str, left: i64| {
        let mut picture = level(target).draw();
        imageops::replace(&mut picture, &imageops::crop_imm(&level(source).draw(), 0, 0, 8, 8).to_image(), left, 8);
        Level::from_picture(&picture)
    };
    assert_refused(with_first_tile_of(LAKE, LAKE, 0), "row 2: a second start");
    assert_refused(with_first_tile_of("GS", ROOM, 8), "row 2: a room cannot hold a goal");
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn enlarged_and_compressed_pictures_are_read_back(
        original in any_level(),
        factor in prop_oneof![Just(1.0f32), Just(2.0), 1.0f32..5.0],
        filter in prop::sample::select(&FILTERS),
        quality in prop::option::of(75..=95u8),
    ) {
        let enlarged = enlarge(&original.draw(), factor, filter);
        let saved = quality.map(|quality| compress(&enlarged, quality)).unwrap_or(enlarged);
        prop_assert_eq!(Level::from_picture(&saved).unwrap(), original);
    }

    #[test]
    fn a_damaged_picture_never_gives_another_level(
        original in any_level(),
        factor in 0.6f32..2.0,
        filter in prop::sample::select(&FILTERS),
        quality in 1..50u8,
        [left, top] in [0..3u32, 0..3u32],
    ) {
        let cropped = imageops::crop_imm(&original.draw(), left, top, u32::MAX, u32::MAX).to_image();
        let read = Level::from_picture(&compress(&enlarge(&cropped, factor, filter), quality));
        prop_assert!(read.ok().is_none_or(|read| read == original));
    }
}
