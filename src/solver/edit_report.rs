//! The result of one edit, as `edit --json` prints it.

use std::path::Path;

use serde::Serialize;

use crate::engine::{EditOutput, FlowSettings, Platform};

#[derive(Clone, Debug, Serialize)]
pub struct EditReport {
    pub output: String,
    pub width: u32,
    pub height: u32,
    #[serde(flatten)]
    pub platform: Platform,
    pub seconds: f64,
    pub flops: f64,
    pub settings: FlowSettings,
    pub warnings: Vec<String>,
}

impl EditReport {
    pub fn new(
        output: &Path,
        edited: &EditOutput,
        platform: Platform,
        settings: FlowSettings,
        warnings: Vec<String>,
    ) -> Self {
        let ((width, height), &EditOutput { seconds, flops, .. }) = (edited.picture.dimensions(), edited);
        Self { output: output.to_string_lossy().into(), width, height, platform, seconds, flops, settings, warnings }
    }
}
