//! The files that show an episode: `solve --out`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::engine::Outcome;
use crate::picture::{Destination, Frame, film_strip, write_animation};
use crate::staging;

const FILM_STRIP: &str = "film-strip.png";
const ANIMATION: &str = "animation.gif";
const WORKSPACES: &str = "workspaces.safetensors";

fn hop_file(hop: usize) -> String {
    format!("hop-{hop:03}.png")
}

/// A file that [`write_artifacts`] could replace.
pub fn first_artifact(folder: &Path) -> Option<PathBuf> {
    let is_hop = |name: &str| name.strip_prefix("hop-")?.strip_suffix(".png")?.parse::<usize>().ok();
    let is_artifact = |name: &str| [FILM_STRIP, ANIMATION, WORKSPACES].contains(&name) || is_hop(name).is_some();
    let files = folder.read_dir().ok()?.flatten();
    files.filter(|file| file.file_name().to_str().is_some_and(is_artifact)).map(|file| file.path()).min()
}

/// Makes the folder, and finds out before the long work whether it can be written to.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).with_context(|| format!("cannot write to the folder {}", folder.display()))
}

/// Writes each recorded hop's picture, a film strip, an animation and the float workspaces into an existing folder.
pub fn write_artifacts(folder: &Path, outcome: &Outcome) -> Result<()> {
    let recorded: Vec<_> =
        outcome.hops.iter().filter_map(|hop| Some((&hop.thought, hop.recording.as_ref()?))).collect();
    let write = || -> Result<()> {
        let mut frames = Vec::new();
        for (hop, (thought, recording)) in recorded.iter().enumerate() {
            Destination::new(folder.join(hop_file(hop)))?.save(&recording.picture)?;
            frames.push(Frame { picture: &recording.picture, caption: format!("{hop}. {thought}") });
        }
        // A longer episode's last pictures would pass for this one's.
        for stale in (recorded.len()..).map(|hop| folder.join(hop_file(hop))).take_while(|path| path.is_file()) {
            std::fs::remove_file(stale)?;
        }
        Destination::new(folder.join(FILM_STRIP))?.save(&film_strip(&frames))?;
        write_animation(folder.join(ANIMATION), &frames)?;

        let planar: Vec<_> =
            recorded.iter().map(|(_, recording)| (&recording.workspace, recording.workspace.planar())).collect();
        let tensors = planar.iter().enumerate().map(|(hop, (latent, values))| {
            let shape = vec![latent.channels(), latent.size[0], latent.size[1]];
            Ok((format!("workspace.{hop}"), TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?))
        });
        let bytes = safetensors::serialize(tensors.collect::<Result<Vec<_>>>()?, None)?;
        Ok(staging::write(&folder.join(WORKSPACES), &bytes)?)
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}
