//! Naming a file of a kind that nothing here reads, by its first bytes.

use anyhow::{Result, bail};

const UNPACK: &str = "unpack it first";
const CONVERT: &str = "save it as PNG or JPEG first";
/// The offset and the bytes of a signature, what it stands for, and what to do about it.
const SIGNATURES: [(usize, &[u8], &str, &str); 10] = [
    (0, b"\x1f\x8b", "a gzip file", UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a Zstandard file", UNPACK),
    (0, b"\xfd7zXZ\0", "an xz file", UNPACK),
    (4, b"1AY&SY", "a bzip2 file", UNPACK),
    (0, b"PK\x03\x04", "a ZIP file, as spreadsheets are too", "unpack it or export it as text first"),
    (0, b"PAR1\x15", "a Parquet file", "export it as JSON Lines first"),
    (0, b"%PDF-", "a PDF file", "export its text or its picture first"),
    (4, b"ftypheic", "a HEIC picture", CONVERT),
    (4, b"ftypmif1", "a HEIF picture", CONVERT),
    (4, b"ftypavif", "an AVIF picture", CONVERT),
];

pub fn refuse_unreadable(start: &[u8]) -> Result<()> {
    match SIGNATURES.iter().find(|(offset, bytes, ..)| start.get(*offset..).is_some_and(|rest| rest.starts_with(bytes)))
    {
        Some((.., kind, advice)) => bail!("it is {kind}: {advice}"),
        None => Ok(()),
    }
}
