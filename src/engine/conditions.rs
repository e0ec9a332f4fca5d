//! The flow's conditions as prompts: texts, and the pictures that go with them, through the text encoder's template.

use std::sync::Arc;

use anyhow::{Result, ensure};
use image::RgbImage;

use super::manifest::{GUIDE_FIELD, PICTURES_FIELD};
use super::sizing::fit;
use super::{FlowSettings, Manifest};
use crate::digest::Digest;
use crate::flow::Detail;
use crate::models::prompt::{Picture, Prompt, Prompter};

/// What a hop is to draw.
pub(super) struct ConditionInputs<'a> {
    pub text: String,
    /// The flow state's pictures, for a text encoder that looks at them.
    pub pictures: &'a [Arc<RgbImage>],
    pub detail: Detail,
    /// Of the new latent, when it starts from noise. The default is the size of the last one.
    pub size: Option<[usize; 2]>,
}

/// A [`ConditionInputs`] that is ready for the device.
#[derive(Clone)]
pub(super) struct Conditions {
    /// The guide, then the null text if there is one. Equal keys mean equal prompts.
    pub conditions: [Option<(u64, Arc<Prompt>)>; 2],
    pub detail: Detail,
    pub size: Option<[usize; 2]>,
}

pub struct Conditioner {
    pub prompter: Arc<Prompter>,
    template: String,
    picture_template: String,
    picture_area: Option<u32>,
    /// Leading tokens that the transformer does not see.
    pub(super) skip: usize,
    max_model_len: usize,
}

impl Conditioner {
    pub(super) fn new(prompter: Arc<Prompter>, manifest: &Manifest, max_model_len: usize) -> Self {
        Self {
            prompter,
            template: manifest.condition_template.clone(),
            picture_template: manifest.picture_template.clone(),
            picture_area: manifest.encoder_area,
            skip: manifest.condition_skip,
            max_model_len,
        }
    }

    pub(super) fn takes_pictures(&self) -> bool {
        self.template.contains(PICTURES_FIELD)
    }

    /// `labelled`: whether the pictures get the model's own template, or stand bare.
    pub fn prompt(&self, text: &str, pictures: &[Picture], labelled: bool) -> Result<Prompt> {
        let prompt = self.fitting_prompt(text, pictures, labelled)?;
        ensure!(prompt.keys.len() > self.skip, "condition_skip leaves nothing of the condition");
        Ok(prompt)
    }

    /// Fails if the text alone is too long.
    pub(super) fn check_length(&self, text: &str) -> Result<()> {
        if text.is_empty() { Ok(()) } else { self.fitting_prompt(text, &[], false).map(drop) }
    }

    fn fitting_prompt(&self, text: &str, pictures: &[Picture], labelled: bool) -> Result<Prompt> {
        let template =
            &self.picture_template[if labelled { 0 } else { self.picture_template.find("<|").unwrap_or(0) }..];
        let listed: String =
            (1..=pictures.len()).map(|number| template.replace("{number}", &number.to_string())).collect();
        let tokenizer = &self.prompter.tokenizer;
        let filled = self.template.replace(PICTURES_FIELD, &listed).replace(GUIDE_FIELD, &tokenizer.escape(text));
        let ids = tokenizer.encode(&filled)?;
        let prompt = self.prompter.prompt(&ids, pictures)?;
        prompt.room(0, self.max_model_len)?;
        Ok(prompt)
    }

    /// `is_shared` says whether other requests may have the same pictures.
    pub(super) fn tokenise(
        &self,
        ConditionInputs { text, pictures, detail, size }: ConditionInputs,
        settings: &FlowSettings,
        is_shared: bool,
    ) -> Result<Conditions> {
        let area = self.picture_area.filter(|_| settings.resize);
        let shrink = |picture: &Arc<RgbImage>| {
            let picture = self.prompter.picture(area.map_or_else(|| picture.clone(), |area| fit(picture, area).into()));
            picture.map(|picture| picture.shared_if(is_shared))
        };
        let pictures = pictures.iter().filter(|_| self.takes_pictures()).map(shrink).collect::<Result<Vec<_>>>()?;
        let start = Digest::of([u8::from(settings.picture_labels)]);
        let shown = pictures.iter().fold(start, |digest, picture| digest.and(picture.identity().to_le_bytes()));
        let condition = |text: &str| -> Result<_> {
            let key = shown.and(Digest::of(text)).number();
            Ok((key, self.prompt(text, &pictures, settings.picture_labels)?.into()))
        };
        let conditions = [Some(condition(&text)?), settings.null_text().map(condition).transpose()?];
        Ok(Conditions { conditions, detail, size })
    }
}
