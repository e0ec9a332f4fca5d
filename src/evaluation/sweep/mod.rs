//! The same items under many settings, as a table and as plots.

mod panels;
mod plan;
mod plot;
mod subject;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::Progress;
use crate::backend::DeviceId;
use crate::engine::Limits;
use crate::engine::Service;
use crate::solver::prepare_folder;
use crate::staging;
pub use plan::{Axes, MAX_VARIANTS, Plan, Variant};
pub use subject::Measured;

const TABLE: &str = "table.md";
const RESULTS: &str = "results.json";

/// One variant on the levels of one task and size, or on a benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub variant: Variant,
    /// Or the benchmark.
    pub task: String,
    pub size: Option<usize>,
    /// A sentence for each setting, or for the size, that the model was not trained for.
    pub untrained: Vec<String>,
    #[serde(flatten)]
    pub measured: Measured,
}

#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    /// What repeats it.
    pub command: String,
    pub hardware: String,
    pub rows: Vec<Row>,
}

impl Plan {
    /// Writes into `folder` after every variant, so that a sweep that is stopped keeps what it has measured.
    pub fn run(
        &self,
        (devices, limits): (Vec<DeviceId>, Limits),
        command: String,
        folder: &Path,
        progress: &dyn Progress,
    ) -> Result<Sweep> {
        prepare_folder(folder)?;
        let mut sweep = Sweep { command, hardware: hardware(&devices)?, rows: Vec::new() };
        for (model, variants) in &self.models {
            let load = || format!("cannot load {}", variants[0].model);
            let service = Service::start(&devices, model, limits).with_context(load)?;
            for variant in variants {
                for subject in &self.subjects {
                    let measured = subject.measure(&service, &variant.overrides, self.prompt.as_ref(), progress)?;
                    let (task, size) = (subject.task.clone(), subject.size);
                    let untrained = model.manifest.untrained(&variant.settings, size.map(|size| [size; 2]));
                    sweep.rows.push(Row { variant: variant.clone(), task, size, untrained, measured });
                }
                sweep.write(folder)?;
            }
        }
        Ok(sweep)
    }
}

impl Sweep {
    /// A file that [`Self::write`] would replace.
    pub fn first_file(folder: &Path) -> Option<PathBuf> {
        [RESULTS, TABLE].into_iter().chain(plot::files()).map(|name| folder.join(name)).find(|path| path.exists())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let texts = [(TABLE, Some(self.table())), (RESULTS, Some(serde_json::to_string(self)? + "\n"))];
        texts.into_iter().chain(plot::draw_all(&self.rows)?).try_for_each(|(name, text)| {
            let path = folder.join(name);
            let written = match text {
                Some(text) => staging::write(&path, text.as_bytes()),
                // An earlier sweep's plot would pass for this one's.
                None if path.exists() => std::fs::remove_file(&path),
                None => Ok(()),
            };
            written.with_context(|| format!("cannot write {}", path.display()))
        })
    }
}

fn hardware(devices: &[DeviceId]) -> Result<String> {
    let describe = |&device: &DeviceId| {
        let name = device.open()?.name();
        Ok(if device == DeviceId::Cpu { format!("{name} with {} threads", rayon::current_num_threads()) } else { name })
    };
    Ok(devices.iter().map(describe).collect::<Result<Vec<_>>>()?.join(", "))
}

/// For a table's cell or a plot's label. XML has no way to write most control characters.
fn on_one_line(text: &str) -> String {
    text.replace(|character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'), " ")
}
