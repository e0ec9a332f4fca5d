//! Picture files as upright, opaque, 8-bit RGB.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::signature::refuse_unreadable;

/// A larger picture is refused from its header, before it takes any memory.
pub const MAX_PIXELS: u64 = 64_000_000;
/// The limit for the pictures of one prompt together.
const MAX_TOTAL_PIXELS: u64 = 4 * MAX_PIXELS;
/// Enough for the largest picture without compression, at 16 bits and with alpha.
const MAX_FILE_BYTES: u64 = 512 << 20;
const DAMAGED: &str = "damaged picture";

const FORMATS: [ImageFormat; 6] =
    [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Bmp, ImageFormat::Tiff];

/// Reads a picture file, whatever its name. EXIF rotation is applied and transparency becomes white.
pub fn open(path: impl AsRef<Path>) -> Result<RgbImage> {
    with_bytes(path.as_ref(), decode)
}

/// Checks every header before it decodes the first picture.
pub fn open_all(paths: &[PathBuf]) -> Result<Vec<RgbImage>> {
    let mut total = 0;
    for path in paths {
        total += with_bytes(path, pixels)?;
        ensure!(total <= MAX_TOTAL_PIXELS, "the pictures may have {} megapixels in all", MAX_TOTAL_PIXELS / 1_000_000);
    }
    paths.iter().map(open).collect()
}

/// Gives `parse` the content of a file that starts like a picture.
pub(crate) fn with_bytes<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let read = || {
        // Opening a pipe could block for good.
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(metadata.len() <= MAX_FILE_BYTES, "the file is past the limit of {} MiB", MAX_FILE_BYTES >> 20);
        let (mut file, mut bytes) = (BufReader::new(File::open(path)?), Vec::new());
        check_signature(file.fill_buf()?)?;
        file.read_to_end(&mut bytes)?;
        parse(&bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Whether a file starts like a picture that [`open`] reads.
pub fn has_signature(bytes: &[u8]) -> bool {
    // A text may start with BMP's two letters, but has no zero where BMP has its header's size.
    let is_text = |format| format == ImageFormat::Bmp && bytes.get(17) != Some(&0);
    image::guess_format(bytes).is_ok_and(|format| FORMATS.contains(&format) && !is_text(format))
}

fn check_signature(bytes: &[u8]) -> Result<()> {
    refuse_unreadable(bytes)?;
    ensure!(has_signature(bytes), "not a PNG, JPEG, WebP, GIF, BMP or TIFF picture");
    Ok(())
}

fn read_header(bytes: &[u8]) -> Result<impl ImageDecoder> {
    check_signature(bytes)?;
    let decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder().map_err(explain)?;
    let (width, height) = decoder.dimensions();
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS,
        "the picture is {width} x {height}, past the limit of {} megapixels",
        MAX_PIXELS / 1_000_000
    );
    Ok(decoder)
}

fn explain(error: ImageError) -> Error {
    let is_sound = matches!(error, ImageError::Unsupported(_));
    Error::new(error).context(if is_sound { "this kind of picture is not read: save it as PNG first" } else { DAMAGED })
}

/// How many a file's header promises.
pub fn pixels(bytes: &[u8]) -> Result<u64> {
    let (width, height) = read_header(bytes)?.dimensions();
    Ok(u64::from(width) * u64::from(height))
}

/// The width and height that [`decode`] would give, from the header alone.
pub fn upright_size(bytes: &[u8]) -> Result<(u32, u32)> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let mut decoder = read_header(bytes)?;
    let (width, height) = decoder.dimensions();
    let is_sideways = matches!(decoder.orientation(), Ok(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH));
    Ok(if is_sideways { (height, width) } else { (width, height) })
}

/// As [`open`], for a file's bytes.
pub fn decode(bytes: &[u8]) -> Result<RgbImage> {
    let mut decoder = read_header(bytes)?;
    // Viewers show a picture with damaged EXIF data as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = match image::guess_format(bytes)? {
        ImageFormat::Jpeg => decode_jpeg(bytes, decoder.dimensions()).context(DAMAGED)?,
        _ => DynamicImage::from_decoder(decoder).map_err(explain)?,
    };
    picture.apply_orientation(orientation);
    Ok(flatten_onto_white(picture))
}

/// `image` fills in whatever is missing from a file that is cut off. Its decoder's incremental mode reports that, and
/// unlike its strict mode still takes the small faults that cameras make.
fn decode_jpeg(bytes: &[u8], (width, height): (u32, u32)) -> Result<DynamicImage> {
    let options = DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.set_incremental_mode(true);
    let levels = decoder.decode().context("it is cut off or corrupt")?;
    Ok(RgbImage::from_raw(width, height, levels).context("its colours are not supported")?.into())
}

fn flatten_onto_white(picture: DynamicImage) -> RgbImage {
    if !picture.has_alpha() {
        return picture.into_rgb8();
    }
    let rgba = picture.into_rgba8();
    RgbImage::from_fn(rgba.width(), rgba.height(), |x, y| {
        let [red, green, blue, alpha] = rgba[(x, y)].0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}
