//! `specflow edit`.

use std::path::PathBuf;

use crate::engine::EditRequest;
use crate::picture;
use crate::solver::{EditReport, FlowOverrides};
use crate::weights::Folder;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use same_file::is_same_file;

use super::model::{DeviceArguments, FlowModelArguments};
use super::{Overwrite, print, print_json, warn};

#[derive(clap::Args)]
pub struct Arguments {
    /// A diffusers pipeline folder, a folder with a specflow.json, or a hub id such as Qwen/Qwen-Image-Edit-2509
    #[arg(long)]
    model: String,
    /// A picture to edit; may be repeated
    #[arg(long, required = true, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// What to change
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// Where to write the result: a .png, .jpg or .webp
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The width of the result [default: that of the last picture, fitted to about a megapixel]
    #[arg(short = 'W', long, value_parser = clap::value_parser!(u32).range(1..))]
    width: Option<u32>,
    /// The height of the result [default: that of the last picture, fitted to about a megapixel]
    #[arg(short = 'H', long, value_parser = clap::value_parser!(u32).range(1..))]
    height: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    adapters: FlowModelArguments,
    #[command(flatten)]
    overrides: FlowOverrides,
    #[command(flatten)]
    device: DeviceArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, image, prompt, output, width, height, json, overwrite, adapters, overrides, device } =
        arguments;
    EditRequest::check_picture_count(image.len())?;
    overwrite.check(image.iter().find(|input| is_same_file(input, output).unwrap_or(false)).cloned())?;
    let pictures = picture::open_all(image)?;
    let destination = picture::Destination::new(output.clone())?;
    destination.check_folder()?;

    let model = adapters.adapt(Folder::locate(model)?)?.without_controller();
    let settings = overrides.apply(model.manifest.settings().flow)?;
    let warnings = model.manifest.untrained_flow(&settings);
    warn(&warnings);
    let edit = EditRequest {
        pictures,
        prompt: prompt.clone(),
        width: *width,
        height: *height,
        settings: settings.clone(),
        noise: None,
    };
    let mut engine = device.load(&model)?;

    let progress = ProgressBar::new(settings.steps as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} step {pos}/{len}, {eta} left")?);
    let edited = engine.edit(edit, || progress.inc(1))?;
    progress.finish_and_clear();
    let (seconds, (width, height), platform) = (edited.seconds, edited.picture.dimensions(), engine.platform());
    destination.save(&edited.picture)?;
    if *json {
        return print_json(&EditReport::new(output, &edited, platform, settings, warnings));
    }
    print(format_args!(
        "wrote {}: {width} x {height}, {} steps in {seconds:.1} s on {platform}",
        output.display(),
        settings.steps
    ))
}
