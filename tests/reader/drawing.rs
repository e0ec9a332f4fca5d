//! Levels drawn as others draw them. The sprites are plain shapes in about the colours of the published ones.

use image::codecs::jpeg::JpegEncoder;
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use specflow::picture;
use specflow::tasks::{Dice, Level};

pub type Colour = [u8; 3];
/// Left, top, right and bottom.
pub type Area = [f32; 4];
/// Its areas are shares of a cell.
type Sprite = &'static [(Area, Colour)];

pub const BLACK: Colour = [0; 3];
pub const WHITE: Colour = [255; 3];
const FILTERS: [FilterType; 4] =
    [FilterType::Nearest, FilterType::Triangle, FilterType::CatmullRom, FilterType::Lanczos3];

pub fn fill(picture: &mut RgbImage, area: Area, colour: Colour) {
    let [left, top, right, bottom] = area.map(|side| side.round() as u32);
    for y in top..bottom.min(picture.height()) {
        (left..right.min(picture.width())).for_each(|x| picture[(x, y)] = Rgb(colour));
    }
}

pub fn dot(picture: &mut RgbImage, [x, y]: [f32; 2], radius: f32, colour: Colour) {
    for row in (y - radius) as u32..(y + radius).ceil() as u32 {
        let reach = (radius.powi(2) - (row as f32 + 0.5 - y).powi(2)).max(0.0).sqrt();
        fill(picture, [x - reach, row as f32, x + reach, row as f32 + 1.0], colour);
    }
}

/// Each character of a level's text, with its column and row.
fn letters(level: &Level) -> Vec<(usize, usize, char)> {
    let text = level.to_string();
    text.lines().enumerate().flat_map(|(y, line)| line.chars().enumerate().map(move |(x, c)| (x, y, c))).collect()
}

pub struct LakeSprites {
    floor: Colour,
    by_letter: [(char, Sprite); 4],
}

const DARK: Colour = [56, 56, 68];
const RIBBON: Colour = [220, 130, 45];
const LETTER: (Area, Colour) = ([0.08, 0.08, 0.22, 0.35], DARK);

pub const GYM: LakeSprites = LakeSprites {
    floor: [246, 250, 253],
    by_letter: [
        ('F', &[([0.15, 0.6, 0.45, 0.72], [204, 230, 255]), ([0.5, 0.25, 0.85, 0.38], [204, 230, 255])]),
        ('H', &[([0.08, 0.12, 0.92, 0.88], [92, 215, 246]), ([0.2, 0.06, 0.8, 0.14], [40, 150, 230])]),
        (
            'S',
            &[
                ([0.35, 0.22, 0.65, 0.36], [70, 150, 60]),
                ([0.35, 0.36, 0.65, 0.52], [220, 170, 135]),
                ([0.35, 0.52, 0.65, 0.8], [150, 40, 50]),
            ],
        ),
        (
            'G',
            &[
                ([0.19, 0.19, 0.81, 0.81], [80, 70, 75]),
                ([0.43, 0.19, 0.57, 0.81], RIBBON),
                ([0.19, 0.43, 0.81, 0.57], RIBBON),
            ],
        ),
    ],
};

pub const GYMNASIUM: LakeSprites = LakeSprites {
    floor: [198, 224, 242],
    by_letter: [
        ('F', &[]),
        ('H', &[([0.12, 0.1, 0.88, 0.9], [92, 138, 190])]),
        (
            'S',
            &[
                LETTER,
                ([0.35, 0.25, 0.65, 0.55], DARK),
                ([0.4, 0.31, 0.6, 0.5], [208, 210, 216]),
                ([0.37, 0.55, 0.45, 0.8], DARK),
                ([0.55, 0.55, 0.63, 0.8], DARK),
            ],
        ),
        ('G', &[LETTER, ([0.33, 0.35, 0.38, 0.85], DARK), ([0.38, 0.35, 0.75, 0.55], [202, 102, 92])]),
    ],
};

/// As in Gym, the window is at most 512 pixels a side, and black where whole cells do not fill it.
pub fn lake(level: &Level, sprites: &LakeSprites) -> RgbImage {
    let [width, height] = [level.cols(), level.rows()].map(|cells| (64 * cells).min(512));
    let mut picture = RgbImage::new(width as u32, height as u32);
    let (across, down) = ((width / level.cols()) as f32, (height / level.rows()) as f32);
    for (x, y, letter) in letters(level) {
        let place = |[left, top, right, bottom]: Area| {
            [
                (x as f32 + left) * across,
                (y as f32 + top) * down,
                (x as f32 + right) * across,
                (y as f32 + bottom) * down,
            ]
        };
        fill(&mut picture, place([0.0, 0.0, 1.0, 1.0]), [180, 200, 230]);
        fill(&mut picture, place([1.0 / across, 1.0 / down, 1.0 - 1.0 / across, 1.0 - 1.0 / down]), sprites.floor);
        for &(area, colour) in sprites.by_letter.iter().find(|entry| entry.0 == letter).unwrap().1 {
            fill(&mut picture, place(area), colour);
        }
    }
    picture
}

/// As maze-dataset has it: a pixel for each character.
pub fn blocks(level: &Level) -> RgbImage {
    let mut picture = RgbImage::new(2 * level.cols() as u32 + 1, 2 * level.rows() as u32 + 1);
    for (x, y, letter) in letters(level) {
        picture[(x as u32, y as u32)] = Rgb(match letter {
            '#' => BLACK,
            'S' => [0, 255, 0],
            'E' => [255, 0, 0],
            _ => WHITE,
        });
    }
    picture
}

/// Lengths are in pixels. The padding lies beyond the middle of the outer wall.
#[derive(Clone, Copy, Debug)]
pub struct Print {
    pub pitch: f32,
    pub line: f32,
    pub outer_line: f32,
    pub padding: f32,
    pub ink: Colour,
    pub paper: Colour,
}

pub const PLAIN: Print = Print { pitch: 24.0, line: 2.0, outer_line: 2.0, padding: 10.0, ink: BLACK, paper: WHITE };

impl Print {
    /// The middle of a character of a maze's text.
    pub fn middle(&self, x: usize, y: usize) -> [f32; 2] {
        [x, y].map(|at| self.padding + at as f32 * self.pitch / 2.0)
    }

    fn blank(&self, level: &Level) -> RgbImage {
        let [width, height] = self.middle(2 * level.cols(), 2 * level.rows()).map(|end| (end + self.padding).round());
        RgbImage::from_pixel(width as u32, height as u32, Rgb(self.paper))
    }

    /// Along each of the `sides` that lies between two posts.
    fn strokes(&self, picture: &mut RgbImage, level: &Level, sides: impl Fn(usize, usize, char) -> bool) {
        for (x, y, _) in letters(level).into_iter().filter(|&(x, y, letter)| (x + y) % 2 == 1 && sides(x, y, letter)) {
            let is_outer = x % (2 * level.cols()) == 0 || y % (2 * level.rows()) == 0;
            let half = if is_outer { self.outer_line } else { self.line } / 2.0;
            let ([left, top], [right, bottom]) = (self.middle(x - x % 2, y - y % 2), self.middle(x + x % 2, y + y % 2));
            fill(picture, [left - half, top - half, right + half, bottom + half], self.ink);
        }
    }

    /// `gaps` are characters of the outer wall.
    pub fn walls(&self, level: &Level, gaps: &[(usize, usize)]) -> RgbImage {
        let mut picture = self.blank(level);
        self.strokes(&mut picture, level, |x, y, letter| letter == '#' && !gaps.contains(&(x, y)));
        picture
    }

    pub fn mark(&self, picture: &mut RgbImage, level: &Level, start: Colour, goal: Colour) {
        for (x, y, letter) in letters(level).into_iter().filter(|entry| "SE".contains(entry.2)) {
            dot(picture, self.middle(x, y), 0.2 * self.pitch, if letter == 'S' { start } else { goal });
        }
    }
}

/// As DiffThinker has it: a faint grid, outer walls cut in half by the picture's edge, and two dots.
pub fn dotted(level: &Level) -> RgbImage {
    let pitch = 512.0 / level.rows().max(level.cols()).max(6) as f32;
    let print = Print { pitch, line: 0.22 * pitch, outer_line: 0.22 * pitch, padding: 0.0, ..PLAIN };
    let mut picture = print.blank(level);
    Print { line: pitch / 16.0, ink: [224; 3], ..print }.strokes(&mut picture, level, |_, _, _| true);
    print.strokes(&mut picture, level, |_, _, letter| letter == '#');
    print.mark(&mut picture, level, [255, 255, 0], [0, 0, 255]);
    picture
}

/// The maze with its start at the top or the left and its goal at the bottom or the right, and the gaps beside them.
pub fn with_gaps(level: &Level, dice: &mut Dice) -> (Level, [(usize, usize); 2]) {
    let (right, bottom) = (2 * level.cols(), 2 * level.rows());
    let gaps = [(0, 0), (right, bottom)].map(|(x, y)| match dice.chance(0.5) {
        true => (x, 1 + 2 * dice.below(level.rows())),
        false => (1 + 2 * dice.below(level.cols()), y),
    });
    let [start, goal] = gaps.map(|(x, y)| y.clamp(1, bottom - 1) * (right + 2) + x.clamp(1, right - 1));
    if start == goal {
        return with_gaps(level, dice);
    }
    let mut text = level.to_string().replace(['S', 'E'], " ").into_bytes();
    (text[start], text[goal]) = (b'S', b'E');
    (crate::level(std::str::from_utf8(&text).unwrap()), gaps)
}

pub fn resized(picture: &RgbImage, factor: f32, dice: &mut Dice) -> RgbImage {
    let [width, height] = [picture.width(), picture.height()].map(|side| (side as f32 * factor).round() as u32);
    imageops::resize(picture, width.max(1), height.max(1), dice.pick(&FILTERS))
}

pub fn with_margin(picture: &RgbImage, dice: &mut Dice) -> RgbImage {
    let [left, top, right, bottom] = [(); 4].map(|()| 4 + dice.below(60) as u32);
    let colours = [WHITE, BLACK, [32, 33, 36], [240; 3], [(); 3].map(|()| dice.below(256) as u8)];
    let mut page =
        RgbImage::from_pixel(left + picture.width() + right, top + picture.height() + bottom, Rgb(dice.pick(&colours)));
    imageops::replace(&mut page, picture, left.into(), top.into());
    page
}

pub fn compressed(picture: &RgbImage, quality: usize) -> RgbImage {
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, quality as u8).encode_image(picture).unwrap();
    picture::decode(&bytes).unwrap()
}
