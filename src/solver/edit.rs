//! An edit: the request that it becomes, and its result as `edit --json` prints it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use image::RgbImage;
use serde::{Deserialize, Serialize};

use crate::engine::{EditOutput, EditRequest, FlowOverrides, FlowSettings, Manifest, Platform};

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
pub struct EditOverrides {
    /// The width of the result [default: that of the last picture, fitted to about a megapixel]
    #[arg(short = 'W', long, value_parser = clap::value_parser!(u32).range(1..))]
    pub width: Option<u32>,
    /// The height of the result [default: that of the last picture, fitted to about a megapixel]
    #[arg(short = 'H', long, value_parser = clap::value_parser!(u32).range(1..))]
    pub height: Option<u32>,
    /// Draw this many pictures, with one seed after another; the later ones are NAME-1.png and so on [default: 1]
    #[arg(long)]
    pub n: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    pub flow: FlowOverrides,
}

impl From<FlowOverrides> for EditOverrides {
    fn from(flow: FlowOverrides) -> Self {
        Self { flow, ..Self::default() }
    }
}

impl EditOverrides {
    /// `open` gives the `count` pictures, and is called only once all else has been checked.
    pub fn request(
        &self,
        prompt: &str,
        manifest: &Manifest,
        count: usize,
        open: impl FnOnce() -> Result<Vec<RgbImage>>,
    ) -> Result<EditRequest> {
        let (&Self { width, height, .. }, n) = (self, self.n.unwrap_or(1));
        EditRequest::check_picture_count(count).and(EditRequest::check_seed_count(n))?;
        let settings = self.flow.apply(manifest.settings().flow)?;
        Ok(EditRequest { width, height, n, ..EditRequest::new(open()?, prompt, settings) })
    }
}

/// The files of an edit's `n` pictures. If `n` is past its limit, so is their number.
pub fn edit_outputs(first: &Path, n: usize) -> impl Iterator<Item = PathBuf> + use<'_> {
    let later = (1..n).take_while(|&index| EditRequest::check_seed_count(index).is_ok()).map(|index| {
        let mut name = first.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{index}"));
        first.with_file_name(name).with_added_extension(first.extension().unwrap_or_default())
    });
    [first.into()].into_iter().chain(later)
}

#[derive(Clone, Debug, Serialize)]
pub struct EditReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// Those of the later seeds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_outputs: Vec<String>,
    pub width: u32,
    pub height: u32,
    #[serde(flatten)]
    pub platform: Platform,
    pub seconds: f64,
    pub flops: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped_steps: Option<[Vec<usize>; 2]>,
    pub settings: FlowSettings,
    pub warnings: Vec<String>,
}

impl EditReport {
    /// `output` is the first picture's file, if they were saved.
    pub fn new(output: Option<&Path>, edited: &EditOutput, platform: Platform, manifest: &Manifest) -> Self {
        let files = output.into_iter().flat_map(|first| edit_outputs(first, edited.pictures().count()));
        let mut files = files.map(|path| path.to_string_lossy().into());
        Self {
            output: files.next(),
            other_outputs: files.collect(),
            width: edited.picture.width(),
            height: edited.picture.height(),
            platform,
            seconds: edited.seconds,
            flops: edited.flops,
            skipped_steps: edited.skipped_steps.clone(),
            settings: edited.settings.clone(),
            warnings: manifest.untrained_flow(&edited.settings),
        }
    }
}
