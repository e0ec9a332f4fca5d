//! The files that show an episode: `solve --out`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::Problem;
use crate::engine::{EpisodeOutput, Recording, StepRecording};
use crate::picture::{Destination, Frame, film_strip, write_animation};
use crate::staging;

const FILM_STRIP: &str = "film-strip.png";
const ANIMATION: &str = "animation.gif";
const WORKSPACES: &str = "workspaces.safetensors";
const ROUTE: &str = "route.png";
const STEP_STRIP: &str = "steps.png";
const STEP_ANIMATION: &str = "steps.gif";
const NAMED_FILES: [&str; 6] = [FILM_STRIP, ANIMATION, WORKSPACES, ROUTE, STEP_STRIP, STEP_ANIMATION];

fn hop_file(hop: usize) -> String {
    format!("hop-{hop:03}.png")
}

pub fn first_artifact(folder: &Path) -> Option<PathBuf> {
    artifacts(folder).min()
}

/// The files that [`write_artifacts`] could replace.
pub fn artifacts(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let is_hop = |name: &str| name.strip_prefix("hop-")?.strip_suffix(".png")?.parse::<usize>().ok();
    let is_artifact = move |name: &str| NAMED_FILES.contains(&name) || is_hop(name).is_some();
    let files = folder.read_dir().into_iter().flatten().flatten();
    files.filter(move |file| file.file_name().to_str().is_some_and(is_artifact)).map(|file| file.path())
}

/// Makes the folder, and finds out before the long work whether it can be written to.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).with_context(|| format!("cannot write to the folder {}", folder.display()))
}

fn recordings(outcome: &EpisodeOutput) -> impl Iterator<Item = (&String, &Recording)> {
    outcome.hops.iter().filter_map(|hop| Some((&hop.thought, hop.recording.as_ref()?)))
}

fn frames(outcome: &EpisodeOutput) -> Vec<Frame<'_>> {
    let hops = recordings(outcome).enumerate();
    hops.map(|(hop, (thought, recording))| Frame { picture: &recording.picture, caption: format!("{hop}. {thought}") })
        .collect()
}

pub fn write_film_strip(path: PathBuf, outcome: &EpisodeOutput) -> Result<()> {
    Destination::new(path)?.save(&film_strip(&frames(outcome)))
}

/// Draws a plan on the user's own picture, if the level came as one.
pub fn write_route(folder: &Path, problem: &Problem, plan: &[String]) -> Result<()> {
    let Some((level, depiction)) = problem.level.as_ref().zip(problem.depiction.as_ref()) else { return Ok(()) };
    Destination::new(folder.join(ROUTE))?.save(&level.draw_route_on(&depiction.picture, depiction.grid, plan))
}

fn write_steps(folder: &Path, steps: &[StepRecording]) -> Result<()> {
    let hops = steps.chunk_by(|a, b| a.hop == b.hop).flat_map(|steps| steps.iter().zip(1..));
    let frames: Vec<_> = hops
        .map(|(StepRecording { hop, band, picture }, step)| Frame {
            picture,
            caption: format!("hop {hop}, step {step}: band {band}"),
        })
        .collect();
    Destination::new(folder.join(STEP_STRIP))?.save(&film_strip(&frames))?;
    write_animation(folder.join(STEP_ANIMATION), &frames)
}

/// Writes each recorded hop's picture, a film strip and an animation into an existing folder.
/// Recorded steps get a strip and an animation of their own.
pub fn write_pictures(folder: &Path, outcome: &EpisodeOutput) -> Result<()> {
    let write = || -> Result<()> {
        let frames = frames(outcome);
        for (hop, frame) in frames.iter().enumerate() {
            Destination::new(folder.join(hop_file(hop)))?.save(frame.picture)?;
        }
        // What only an earlier episode wrote would pass for this one's.
        let later_hops = (frames.len()..).map(|hop| folder.join(hop_file(hop))).take_while(|path| path.is_file());
        let optional = [ROUTE, STEP_STRIP, STEP_ANIMATION].map(|name| folder.join(name));
        later_hops.chain(optional).filter(|path| path.is_file()).try_for_each(std::fs::remove_file)?;
        write_film_strip(folder.join(FILM_STRIP), outcome)?;
        write_animation(folder.join(ANIMATION), &frames)?;
        if !outcome.steps.is_empty() {
            write_steps(folder, &outcome.steps)?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}

/// [`write_pictures`], and the float workspaces.
pub fn write_artifacts(folder: &Path, outcome: &EpisodeOutput) -> Result<()> {
    write_pictures(folder, outcome)?;
    let write = || -> Result<()> {
        let planar: Vec<_> =
            recordings(outcome).map(|(_, recording)| (&recording.workspace, recording.workspace.planar())).collect();
        let tensors = planar.iter().enumerate().map(|(hop, (latent, values))| {
            let shape = vec![latent.channels(), latent.size[0], latent.size[1]];
            Ok((format!("workspace.{hop}"), TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?))
        });
        let bytes = safetensors::serialize(tensors.collect::<Result<Vec<_>>>()?, None)?;
        Ok(staging::write(&folder.join(WORKSPACES), &bytes)?)
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}
