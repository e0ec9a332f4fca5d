//! `specflow edit`.

use std::path::PathBuf;

use crate::engine::Model;
use crate::picture::{self, Destination};
use crate::solver::{EditOverrides, EditReport, edit_outputs};
use crate::weights::Folder;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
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
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    overrides: EditOverrides,
    #[command(flatten)]
    adapters: FlowModelArguments,
    #[command(flatten)]
    device: DeviceArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, image, prompt, output, json, overwrite, adapters, overrides, device } = arguments;
    let outputs: Vec<_> = edit_outputs(output, overrides.n.unwrap_or(1)).collect();
    let is_replaced = |input: &&PathBuf| is_same_file(input, output).unwrap_or(false);
    // The later pictures' names are not the user's own choice.
    overwrite.check(image.iter().find(is_replaced).or(outputs[1..].iter().find(|output| output.exists())).cloned())?;
    let destinations: Vec<_> = outputs.into_iter().map(Destination::new).collect::<Result<_>>()?;
    destinations[0].check_folder()?;

    let model = Model { lora_modules: Vec::new(), ..adapters.adapt(Folder::locate(model)?)?.without_controller() };
    let request = overrides.request(prompt, &model.manifest, image.len(), || picture::open_all(image))?;
    warn(&model.manifest.untrained_flow(&request.settings));
    let (mut engine, steps) = (device.load(&model)?, request.settings.steps * request.n);
    let progress = ProgressBar::new(steps as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} step {pos}/{len}, {eta} left")?);
    let edited = engine.edit(request, || progress.inc(1))?;
    progress.finish_and_clear();
    destinations.iter().zip(edited.pictures()).try_for_each(|(destination, picture)| destination.save(picture))?;
    let report = EditReport::new(Some(output), &edited, engine.platform(), &model.manifest);
    if *json {
        return print_json(&report);
    }
    let EditReport { width, height, seconds, platform, .. } = report;
    let files = report.output.iter().chain(&report.other_outputs).join(", ");
    print(format_args!("wrote {files}: {width} x {height}, {steps} steps in {seconds:.1} s on {platform}"))
}
