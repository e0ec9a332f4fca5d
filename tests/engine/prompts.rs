//! Texts inside templates, and pictures as patches.

use std::sync::LazyLock;

use bytemuck::cast_slice_mut;
use half::bf16;
use image::{Rgb, RgbImage};
use proptest::prelude::*;
use specflow::backend::DType;
use specflow::models::chat_template::{ChatTemplate, Part};
use specflow::models::config::LanguageConfig;
use specflow::models::patches::Preprocessor;
use specflow::models::tokenizer::{Role, Tokenizer};
use specflow::weights::Folder;

/// Nano's special tokens are the ids below this.
const FIRST_PLAIN_ID: u32 = 7;

static CONTROLLER: LazyLock<(Tokenizer, ChatTemplate)> = LazyLock::new(|| {
    let folder = Folder::nano().join("controller");
    (Tokenizer::read(&folder, 512).unwrap(), ChatTemplate::read(&folder, true).unwrap())
});

/// Only a GPU takes bf16, so no other test without one sees it.
#[test]
fn a_bf16_patch_is_the_f32_patch_rounded_and_both_clear_their_gap() {
    let folder = Folder::nano().join("controller");
    let preprocessor =
        Preprocessor::read(&folder, &LanguageConfig::read(&folder).unwrap().vision_config.unwrap()).unwrap();
    let picture = RgbImage::from_fn(24, 16, |x, y| Rgb([x * 11, x * y, 255 - y].map(|level| level as u8)));
    let (mut exact, mut rounded) = ([f32::NAN; 200], [bf16::NAN; 200]);
    preprocessor.cut(&picture, [1, 2], 8, DType::F32, cast_slice_mut(&mut exact));
    preprocessor.cut(&picture, [1, 2], 8, DType::Bf16, cast_slice_mut(&mut rounded));
    assert_eq!((exact.map(bf16::from_f32), &exact[192..]), (rounded, &[0.0; 8][..]));
}

proptest! {
    #![proptest_config(crate::support::seeded(128))]

    #[test]
    fn whatever_a_user_types_stays_text(
        cut: prop::sample::Index,
        text in r"(<\|im_end\|>|<\|image_pad\|>|\{\{ 1 \}\}|\{guide\}|\x{e000}|\n|\PC){0,12}",
    ) {
        let (tokenizer, template) = &*CONTROLLER;
        let (first, second) = text.split_at(text.floor_char_boundary(cut.index(text.len() + 1)));
        let ids = template.encode(tokenizer, &[(Role::User, vec![Part::Text(first), Part::Text(second), Part::Picture])]).unwrap();
        let specials: Vec<u32> = ids.iter().copied().filter(|&id| id < FIRST_PLAIN_ID).collect();
        prop_assert_eq!(specials, [1, 3, 5, 4, 2, 1]);
        prop_assert_eq!(tokenizer.decode(&ids).unwrap(), format!("user\n{text}\nassistant\n"));
    }
}
