//! Finds in a fatbin the PTX of the image that the driver would run.

use std::io::Read;

use anyhow::{Context, Result, ensure};

use crate::settings::SETTINGS;

const MAGIC: u64 = 0xba55_ed50;
pub const HEADER_BYTES: usize = 16;
const PTX: u64 = 1;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
/// The image is for one architecture alone, as those for sm_90a are.
const ARCHITECTURE_SPECIFIC: u64 = 0x10_0000;
/// The first driver that reads images compressed with Zstandard.
const ZSTD_DRIVER: i32 = 12040;

/// A little-endian field.
fn field(bytes: &[u8], offset: usize, len: usize) -> u64 {
    bytes[offset..offset + len].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The length of the fatbin that starts with this header.
pub fn length(header: &[u8]) -> Result<usize> {
    ensure!(field(header, 0, 4) == MAGIC, "the module is no fatbin");
    Ok(HEADER_BYTES + field(header, 8, 8) as usize)
}

struct Image<'a> {
    is_ptx: bool,
    architecture: u32,
    flags: u64,
    payload: &'a [u8],
    plain_bytes: usize,
}

impl Image<'_> {
    fn runs_on(&self, card: u32) -> bool {
        match self.flags & ARCHITECTURE_SPECIFIC {
            0 => self.architecture <= card && (self.is_ptx || self.architecture / 10 == card / 10),
            _ => self.architecture == card,
        }
    }

    fn text(&self) -> Result<String> {
        let mut bytes = Vec::new();
        if self.flags & ZSTD != 0 {
            ensure!(SETTINGS.driver >= ZSTD_DRIVER, "this driver cannot decompress the fatbin");
            ruzstd::decoding::StreamingDecoder::new(self.payload)?.read_to_end(&mut bytes)?;
        } else if self.flags & LZ4 != 0 {
            bytes = lz4_flex::decompress(self.payload, self.plain_bytes).ok().context("the fatbin is damaged")?;
        } else {
            bytes = self.payload.to_vec();
        }
        Ok(String::from_utf8(bytes)?)
    }
}

fn images(fatbin: &[u8]) -> Vec<Image<'_>> {
    let (mut rest, mut images) = (&fatbin[HEADER_BYTES..], Vec::new());
    while !rest.is_empty() {
        let [header, padded, compressed] = [(4, 4), (8, 8), (16, 4)].map(|(at, len)| field(rest, at, len) as usize);
        images.push(Image {
            is_ptx: field(rest, 0, 2) == PTX,
            architecture: field(rest, 28, 4) as u32,
            flags: field(rest, 40, 8),
            payload: &rest[header..][..if compressed > 0 { compressed } else { padded }],
            plain_bytes: field(rest, 56, 8) as usize,
        });
        rest = &rest[header + padded..];
    }
    images
}

/// The version of the toolkit that wrote this PTX, counted as a driver's is.
fn toolkit(ptx: &str) -> Option<i32> {
    let (major, minor) = ptx.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some(1000 * major.parse::<i32>().ok()? + 10 * minor.parse::<i32>().ok()?)
}

pub fn ptx(fatbin: &[u8]) -> Result<String> {
    let (card, driver) = (SETTINGS.card.architecture, SETTINGS.driver);
    let (ptx, machine_code): (Vec<_>, Vec<_>) =
        images(fatbin).into_iter().filter(|image| image.runs_on(card)).partition(|image| image.is_ptx);
    let newest = ptx.iter().max_by_key(|image| image.architecture);
    let text = newest.with_context(|| format!("the fatbin has no PTX for sm_{card}"))?.text()?;
    // Machine code runs on any driver of its toolkit's major version, but the driver compiles only PTX that it knows.
    let needed =
        toolkit(&text).map_or(0, |version| if machine_code.is_empty() { version } else { version / 1000 * 1000 });
    ensure!(driver >= needed, "the module needs a driver of version {needed}, and this is {driver}");
    Ok(text)
}
