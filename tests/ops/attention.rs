use specflow::backend::Device;
use specflow::backend::ops::{HEAD_SIZES, HeadCodes, Heads, Pairing, VAE_HEAD_SIZE};

use specflow::backend::cases::Vectors;
use specflow::backend::cases::attention::{AttentionCase, PagedCase};
use specflow::backend::cases::fused::DecodeCase;
use specflow::backend::cases::head_codes::Coded;

on_every_device!(cases: joint_ragged, joint_long, joint_vae, paged_prefill, paged_decode, guessed_tokens);
on_every_device!(fp8: joint_with_head_codes);

const FLAT: f32 = 1.0;
const SHARP: f32 = 8.0;
const HEAD_GROUPS: [usize; 5] = [1, 2, 4, 7, 16];

fn joint(heads: usize, sequences: &[[usize; 2]], score_deviation: f32) -> [AttentionCase; HEAD_SIZES.len()] {
    HEAD_SIZES.map(|size| AttentionCase { heads, size, sequences: sequences.to_vec(), score_deviation })
}

fn joint_ragged() -> Vec<AttentionCase> {
    let ragged = [[1, 0], [7, 127], [0, 0], [0, 128], [129, 300], [128, 128], [0, 1], [127, 1], [64, 129], [300, 0]];
    // Five heads fill an H100, which brings in the kernels with larger tiles.
    [joint(5, &ragged, FLAT), joint(2, &ragged, SHARP), joint(4, &[[8, 16], [5, 16]], FLAT), joint(1, &[[0, 0]], FLAT)]
        .concat()
}

fn joint_long() -> Vec<AttentionCase> {
    [joint(1, &[[7, 2100]], SHARP), joint(2, &[[1000, 129], [0, 0], [1, 7]], FLAT)].concat()
}

fn joint_with_head_codes(device: &Device) {
    let cases =
        [joint_ragged(), joint_long()].concat().into_iter().filter(|case| case.size == HeadCodes::GPU_HEAD_SIZE);
    crate::check_all(device, &cases.map(Coded).collect::<Vec<_>>());
}

fn joint_vae() -> Vec<AttentionCase> {
    let case = |(rows, score_deviation)| AttentionCase {
        heads: 1,
        size: VAE_HEAD_SIZE,
        sequences: vec![[rows, 0]],
        score_deviation,
    };
    [(4, FLAT), (129, SHARP), (700, FLAT)].map(case).to_vec()
}

/// Every head size with every group, alternating flat and sharp scores.
fn paged(sequences: &[[usize; 2]]) -> Vec<PagedCase> {
    let pairs = HEAD_SIZES.into_iter().flat_map(|size| HEAD_GROUPS.map(|group| (size, group)));
    let case = |((size, group), score_deviation)| {
        let kv = if group < 7 { 2 } else { 1 };
        PagedCase { heads: Heads { query: group * kv, kv, size }, sequences: sequences.to_vec(), score_deviation }
    };
    pairs.zip([FLAT, SHARP].into_iter().cycle()).map(case).collect()
}

fn paged_prefill() -> Vec<PagedCase> {
    let mut cases = paged(&[[7, 7], [0, 0], [129, 129], [1, 40], [0, 33], [70, 371], [16, 32], [2, 257]]);
    let heads = Heads { query: 4, kv: 1, size: 128 };
    cases.push(PagedCase { heads, sequences: vec![[300, 2100], [512, 512]], score_deviation: SHARP });
    cases
}

/// Like `paged`, with a norm where the scores are flat.
fn decode(texts: &[[usize; 2]]) -> Vec<DecodeCase> {
    let case = |(index, PagedCase { heads, sequences, score_deviation }): (usize, _)| DecodeCase {
        heads,
        texts: sequences,
        pairing: if index % 3 == 1 { Pairing::Adjacent } else { Pairing::Halves },
        norm: (score_deviation == FLAT).then_some(if index % 4 == 0 { Vectors::One } else { Vectors::Indexed }),
        score_deviation,
    };
    paged(texts).into_iter().enumerate().map(case).collect()
}

fn paged_decode() -> Vec<DecodeCase> {
    let ragged = [[1, 1], [1, 15], [1, 16], [0, 0], [1, 17], [1, 255], [1, 256], [0, 40], [1, 257], [1, 2100]];
    let lone = |context| DecodeCase {
        heads: Heads { query: 32, kv: 8, size: 128 },
        texts: vec![[1, context]],
        pairing: Pairing::Halves,
        norm: Some(Vectors::One),
        score_deviation: FLAT,
    };
    [decode(&ragged), [1, 300, 2100].map(lone).to_vec()].concat()
}

/// Tokens attend to others of their own pass, across the ends of pages and of splits.
fn guessed_tokens() -> Vec<DecodeCase> {
    decode(&[[8, 8], [19, 140], [0, 0], [1, 33], [5, 258], [4, 1026]])
}
