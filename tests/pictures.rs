//! Reading, resizing and presenting pictures. Pillow 13 made the fixtures and the checksums.

use std::fs::{self, File};
use std::io::BufReader;

use image::codecs::gif::GifDecoder;
use image::{AnimationDecoder, DynamicImage, ImageBuffer, ImageFormat, Luma, LumaA, Rgb, RgbImage, Rgba};
use specflow::picture::{self, Filter, Frame};

const WHITE: [u8; 3] = [255; 3];
const RED: Rgb<u8> = Rgb([200, 0, 0]);
const BLUE: Rgb<u8> = Rgb([0, 0, 200]);

fn encode(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    picture.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn pattern() -> RgbImage {
    RgbImage::from_fn(53, 37, |x, y| Rgb([0, 1, 2].map(|c| (x * x * 7 + y * y * 13 + x * y * 3 + c * 101) as u8)))
}

fn count(picture: &RgbImage, colour: Rgb<u8>) -> usize {
    picture.pixels().filter(|&&pixel| pixel == colour).count()
}

fn frame<'a>(picture: &'a RgbImage, caption: &str) -> Frame<'a> {
    Frame { picture, caption: caption.into() }
}

#[test]
fn resizing_equals_pillow() {
    let fnv1a =
        |bytes: &[u8]| bytes.iter().fold(0x811c9dc5, |hash: u32, &b| (hash ^ u32::from(b)).wrapping_mul(16777619));
    let checksums = [
        (53, 37, [0x536f294c, 0x536f294c]),
        (120, 90, [0x4aef41f7, 0x246c9fd5]),
        (20, 16, [0xaca93c7e, 0x9a43be51]),
        (53, 11, [0xa7aac529, 0x7720c5e0]),
        (17, 37, [0x80ac2943, 0x770efe1b]),
        (1, 1, [0xc67e98f3, 0xc67e98f3]),
        (90, 9, [0x04e52727, 0x5a851d61]),
        (9, 90, [0xf87fde6b, 0x308a7543]),
        (50, 30, [0x1cc9445c, 0x286999e6]),
        (50, 31, [0x5a92e9f1, 0x30246bbe]),
    ];
    for (width, height, expected) in checksums {
        let found = [Filter::Bicubic, Filter::Lanczos].map(|f| fnv1a(&picture::resize(&pattern(), width, height, f)));
        assert_eq!(found, expected, "{width} x {height}");
    }
}

#[test]
fn resizing_from_or_to_nothing_gives_the_size_asked_for() {
    assert_eq!(picture::resize(&pattern(), 0, 5, Filter::Bicubic).dimensions(), (0, 5));
    assert_eq!(picture::resize(&RgbImage::new(0, 0), 3, 2, Filter::Lanczos).dimensions(), (3, 2));
}

#[test]
fn files_are_told_by_their_content() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("misnamed.jpg");
    for format in [ImageFormat::Png, ImageFormat::WebP] {
        fs::write(&path, encode(pattern(), format)).unwrap();
        assert!(picture::has_signature(&std::fs::read(&path).unwrap()));
        assert_eq!(picture::open(&path).unwrap(), pattern());
    }
    for text in ["", "P1 looks like a bitmap's signature", "BM is that of another kind of bitmap"] {
        fs::write(&path, text).unwrap();
        assert!(!picture::has_signature(&std::fs::read(&path).unwrap()));
        let message = format!("{:#}", picture::open(&path).unwrap_err());
        assert!(message.contains("misnamed.jpg") && message.contains("not a PNG, JPEG"), "{message}");
    }
    assert!(picture::open(folder.path().join("absent")).unwrap_err().to_string().contains("absent"));
}

#[test]
fn every_colour_type_becomes_rgb_on_white() {
    let read = |source: DynamicImage| picture::decode(&encode(source, ImageFormat::Png)).unwrap()[(0, 0)].0;
    assert_eq!(read(ImageBuffer::from_pixel(1, 1, Luma([90u8])).into()), [90; 3]);
    assert_eq!(read(ImageBuffer::from_pixel(1, 1, Luma([90u16 * 257])).into()), [90; 3]);
    assert_eq!(read(ImageBuffer::from_pixel(1, 1, LumaA([0u8, 0])).into()), WHITE);
    assert_eq!(read(ImageBuffer::from_pixel(1, 1, Rgba([255u8, 0, 100, 128])).into()), [255, 127, 177]);
    assert_eq!(read(ImageBuffer::from_pixel(1, 1, Rgba([65535u16, 0, 0, 51 * 257])).into()), [255, 204, 204]);
    assert_eq!(*picture::open("tests/fixtures/palette.png").unwrap(), *[[200, 10, 10], WHITE].as_flattened());
    assert_eq!(*picture::open("tests/fixtures/colour-key.png").unwrap(), *[[90; 3], WHITE].as_flattened());
}

#[test]
fn exif_rotation_is_applied() {
    let turned = picture::open("tests/fixtures/lake4-turned.jpg").unwrap();
    let upright = picture::open("tests/golden/lake4.png").unwrap();
    let error: usize = turned.iter().zip(upright.iter()).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
    assert!(error / upright.len() < 15, "mean error {}", error / upright.len());
}

#[test]
fn oversized_and_truncated_pictures_are_refused() {
    let mut jpeg = encode(pattern(), ImageFormat::Jpeg);
    let frame_header = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame_header + 5..][..4].copy_from_slice([9000u16.to_be_bytes(); 2].as_flattened());
    assert_eq!(
        picture::decode(&jpeg).unwrap_err().to_string(),
        "the picture is 9000 x 9000, past the limit of 64 megapixels"
    );
    let png = encode(pattern(), ImageFormat::Png);
    assert_eq!(picture::decode(&png[..png.len() / 2]).unwrap_err().to_string(), "damaged picture");
}

fn saved(name: &str) -> Vec<u8> {
    fs::read(format!("tests/fixtures/saved/{name}")).unwrap()
}

#[test]
fn every_format_that_pillow_saves_gives_its_pixels() {
    let read = |name| picture::decode(&saved(name)).unwrap();
    let colours = read("picture.png");
    assert!(["picture.gif", "picture.bmp", "picture.tiff"].map(read).iter().all(|picture| *picture == colours));
    let grey = |Rgb(levels): Rgb<u8>| {
        levels.iter().zip([0.299, 0.587, 0.114]).map(|(&level, share)| f32::from(level) * share).sum::<f32>()
    };
    let greys = RgbImage::from_fn(24, 16, |x, y| Rgb([grey(colours[(x, y)]) as u8; 3]));
    for (name, expected) in [("progressive.jpg", &colours), ("cmyk.jpg", &colours), ("grey.jpg", &greys)] {
        let error: usize = read(name).iter().zip(expected.iter()).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
        assert!(error / expected.len() < 5, "{name}: mean error {}", error / expected.len());
    }
}

#[test]
fn a_sound_file_that_is_not_read_is_not_called_damaged() {
    assert!(picture::decode(&saved("palette.tiff")).unwrap_err().to_string().ends_with("save it as PNG first"));
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused_or_has_all_its_pixels() {
    let names = ["picture.png", "picture.gif", "picture.bmp", "picture.tiff", "progressive.jpg", "grey.jpg"];
    let encoded = [ImageFormat::Jpeg, ImageFormat::WebP].map(|format| encode(pattern(), format));
    for (index, bytes) in names.map(saved).into_iter().chain(encoded).enumerate() {
        let whole = picture::decode(&bytes).unwrap();
        assert!(picture::decode(&[&bytes[..], b"trailer"].concat()).unwrap() == whole);
        for length in 0..bytes.len() {
            let cut = picture::decode(&bytes[..length]).ok();
            assert!(cut.is_none_or(|cut| cut == whole), "file {index}: {length} of {} bytes", bytes.len());
        }
    }
}

#[test]
fn too_many_pixels_in_all_are_refused_from_the_headers() {
    let (folder, mut header) = (tempfile::tempdir().unwrap(), encode(pattern(), ImageFormat::Bmp));
    header[18..26].copy_from_slice([8000u32.to_le_bytes(); 2].as_flattened());
    let path = folder.path().join("cut.bmp");
    fs::write(&path, header).unwrap();
    assert_eq!(
        picture::open_all(&vec![path; 5]).unwrap_err().to_string(),
        "the pictures may have 256 megapixels in all"
    );
}

#[test]
fn a_strip_enlarges_small_frames_and_shrinks_large_ones() {
    let (small, large) = (RgbImage::from_pixel(48, 24, RED), RgbImage::from_pixel(1024, 256, BLUE));
    let strip = picture::film_strip(&[frame(&small, "first"), frame(&large, "second")]);
    assert_eq!(count(&strip, RED), 48 * 24 * 6 * 6);
    assert_eq!(count(&strip, BLUE), 512 * 128);
}

#[test]
fn captions_are_wrapped_spelled_out_and_cut() {
    let tile = RgbImage::from_pixel(32, 32, RED);
    let strip = |caption: &str| picture::film_strip(&[frame(&tile, caption)]);
    assert_ne!(strip("U"), strip("D"));
    assert_ne!(strip("é"), strip("e"));
    assert_eq!(strip("“Привет”\tthere\u{7}"), strip("\"Privet\" there"));
    assert!(strip("one\ntwo").height() > strip("one two").height());
    let endless = strip(&"a long thought ".repeat(10_000));
    assert_eq!(endless.dimensions(), strip(&"line\n".repeat(10)).dimensions());
}

#[test]
fn a_long_episode_wraps_into_a_sheet_that_can_be_opened() {
    let (tile, last) = (RgbImage::from_pixel(40, 40, RED), RgbImage::from_pixel(40, 40, BLUE));
    let mut frames: Vec<Frame> = (0..999).map(|_| frame(&tile, &"thought\n".repeat(20))).collect();
    frames.push(frame(&last, "DONE"));
    let sheet = picture::film_strip(&frames);
    assert!(u64::from(sheet.width()) * u64::from(sheet.height()) <= picture::MAX_PIXELS);
    assert!(sheet.width() < 3 * sheet.height() && sheet.height() < 3 * sheet.width());
    assert_eq!((count(&sheet, RED), count(&sheet, BLUE)), (999 * 160 * 160, 160 * 160));
}

#[test]
fn an_animation_loops_over_its_frames() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("episode.gif");
    let (red, blue) = (RgbImage::from_pixel(40, 40, RED), RgbImage::from_pixel(80, 40, BLUE));
    picture::write_animation(&path, &[frame(&red, "one"), frame(&blue, "two\nlines")]).unwrap();
    let decoded = GifDecoder::new(BufReader::new(File::open(&path).unwrap())).unwrap().into_frames();
    let shown: Vec<RgbImage> = decoded.map(|f| DynamicImage::from(f.unwrap().into_buffer()).into_rgb8()).collect();
    let counts: Vec<_> = shown.iter().map(|picture| (count(picture, RED), count(picture, BLUE))).collect();
    assert_eq!(counts, [(320 * 320, 0), (0, 320 * 160)]);
    assert!(fs::read(&path).unwrap().windows(16).any(|bytes| bytes == b"NETSCAPE2.0\x03\x01\0\0\0"));
    let message = format!("{:#}", picture::write_animation(&path, &[]).unwrap_err());
    assert!(message.contains("at least one frame"), "{message}");
}
