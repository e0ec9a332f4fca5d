//! The form of `/v1/images/edits`, the work that it asks for, and its response.

use std::fmt::Display;
use std::io::Cursor;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::ImageFormat;
use serde_json::{Map, Value, json};

use super::deployment::MAX_STEPS;
use super::messages::check_text_size;
use super::pictures::PictureBudget;
use super::unsupported::unsupported;
use super::{ApiError, Deployment, unix_time};
use crate::engine::{EditOutput, EditRequest};
use crate::solver::{BadField, EditOverrides, EditReport, Fields, set_field};

const MAX_SIDE: u32 = 4096;
/// No setting's value is nearly as long.
const MAX_SETTING_BYTES: usize = 256;
const DIFFUSERS_NAMES: [(&str, &str); 2] = [("num_inference_steps", "steps"), ("true_cfg_scale", "guidance")];
const FORMATS: [(&str, ImageFormat); 3] =
    [("png", ImageFormat::Png), ("jpeg", ImageFormat::Jpeg), ("webp", ImageFormat::WebP)];

#[derive(Default)]
pub struct EditForm {
    pub model: Option<String>,
    files: Vec<Vec<u8>>,
    prompt: Option<String>,
    /// Its place in [`FORMATS`].
    format: usize,
    /// Fields of [`EditOverrides`].
    settings: Map<String, Value>,
}

/// What is kept of an edit's request while its work runs.
pub struct EditResponder {
    format: (&'static str, ImageFormat),
}

impl EditForm {
    /// Takes one field of the form.
    pub fn set(&mut self, name: &str, bytes: Vec<u8>) -> Result<(), ApiError> {
        match name.split('[').next() {
            Some("image") => self.files.push(bytes),
            Some("mask") => return Err(unsupported("mask")),
            _ => {
                check_text_size(bytes.len()).map_err(|error| ApiError::invalid(name, error))?;
                self.set_text(name, String::from_utf8(bytes).map_err(|_| must_be(name, "UTF-8 text"))?)?;
            }
        }
        Ok(())
    }

    fn set_text(&mut self, name: &str, text: String) -> Result<(), ApiError> {
        match (name, text.as_str()) {
            ("model", _) => self.model = Some(text),
            ("prompt", _) => self.prompt = Some(text),
            ("negative_prompt" | "lora", _) => _ = self.settings.insert(name.into(), text.into()),
            (_, "") | ("user" | "moderation", _) | ("size" | "quality" | "background", "auto") => {}
            ("stream", "false" | "False") | ("partial_images", "0") | ("background", "opaque") => {}
            ("size", _) => {
                let (width, height) = parse_size(&text)?;
                self.settings.extend([("width".into(), width.into()), ("height".into(), height.into())]);
            }
            ("output_format", _) => {
                let format = FORMATS.iter().position(|(known, _)| *known == text);
                self.format = format.ok_or_else(|| must_be(name, "png, jpeg or webp"))?;
            }
            ("response_format", "b64_json") => {}
            ("response_format", _) => return Err(must_be(name, "b64_json")),
            _ => self.set_setting(name, text)?,
        }
        Ok(())
    }

    fn set_setting(&mut self, name: &str, text: String) -> Result<(), ApiError> {
        let field = DIFFUSERS_NAMES.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, ours)| ours);
        if text.len() > MAX_SETTING_BYTES {
            return Err(unsupported(name));
        }
        let value: Value = serde_json::from_str(&text.to_lowercase()).unwrap_or(text.into());
        if field == "steps" && !value.as_u64().is_some_and(|steps| (1..=MAX_STEPS as u64).contains(&steps)) {
            return Err(must_be(name, format!("from 1 to {MAX_STEPS}")));
        }
        let invalid = |error| ApiError::invalid(name, format!("bad `{name}`: {error}"));
        if !set_field(&mut EditOverrides::default(), field, value.clone()).map_err(invalid)? {
            return Err(unsupported(name));
        }
        self.settings.insert(field.into(), value);
        Ok(())
    }

    /// Decodes the pictures, so it may take a while. `default_seed` serves a request that has none.
    pub fn prepare(self, deployment: &Deployment, default_seed: u64) -> Result<(EditRequest, EditResponder), ApiError> {
        let prompt = self.prompt.ok_or_else(|| must_be("prompt", "given"))?;
        if self.files.is_empty() {
            return Err(must_be("image", "given"));
        }
        let mut overrides = EditOverrides::from(deployment.overrides.flow.clone());
        overrides.flow.seed = default_seed;
        overrides = Fields::new(self.settings)?.overlay(overrides)?;
        overrides.flow.lora = deployment.adapter(self.model.as_deref(), overrides.flow.lora)?;
        EditRequest::check_seed_count(overrides.n.unwrap_or(1)).context(BadField("n".into()))?;

        let mut budget = PictureBudget::new(None);
        let decode = || self.files.iter().map(|file| budget.decode(file).context(BadField("image".into()))).collect();
        let request = overrides.request(&prompt, &deployment.model.manifest, self.files.len(), decode)?;
        Ok((request, EditResponder { format: FORMATS[self.format] }))
    }
}

impl EditResponder {
    /// The body of the response. It encodes the pictures, so it may take a while.
    pub fn respond(&self, edited: &EditOutput, deployment: &Deployment) -> Result<Value, ApiError> {
        let (name, format) = self.format;
        let encode = |picture: &image::RgbImage| {
            let mut file = Cursor::new(Vec::new());
            let written = picture.write_to(&mut file, format);
            written.map_err(|error| ApiError::new(500, format!("cannot encode the picture: {error}")))?;
            Ok(json!({"b64_json": BASE64_STANDARD.encode(file.get_ref())}))
        };
        Ok(json!({
            "created": unix_time(),
            "data": edited.pictures().map(encode).collect::<Result<Value, ApiError>>()?,
            "output_format": name,
            "size": format!("{}x{}", edited.picture.width(), edited.picture.height()),
            "specflow": EditReport::new(None, edited, deployment.platform, &deployment.model.manifest),
        }))
    }
}

fn must_be(name: &str, expected: impl Display) -> ApiError {
    ApiError::invalid(name, format!("`{name}` must be {expected}"))
}

fn parse_size(text: &str) -> Result<(u32, u32), ApiError> {
    let side = |text: &str| text.parse().ok().filter(|side| (1..=MAX_SIDE).contains(side));
    let size = text.split_once('x').and_then(|(width, height)| side(width).zip(side(height)));
    size.ok_or_else(|| must_be("size", format!("auto, or WIDTHxHEIGHT with sides from 1 to {MAX_SIDE}")))
}
