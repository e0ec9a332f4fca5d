use specflow::backend::ops::NormKind;

use specflow::backend::cases::Vectors::{Indexed, One};
use specflow::backend::cases::rowwise::{ArgmaxCase, DifferenceCase, GatherCase, LevelsCase, NormCase, TopKCase};

on_every_device!(cases: norm, gather, argmax, top_k, difference, levels);

fn norm() -> Vec<NormCase> {
    let variants =
        [(1, One, None, 0.0), (37, One, Some(One), 64.0), (130, Indexed, Some(Indexed), 0.5), (6, Indexed, None, 0.0)];
    let mut cases = Vec::new();
    for kind in [NormKind::Layer, NormKind::Rms] {
        for width in [8, 64, 96, 128, 192, 264, 384, 1152, 3072, 4608, 5120] {
            cases.extend(variants.map(|(rows, scale, shift, mean)| NormCase {
                kind,
                shape: [rows, width],
                silu: shift.is_none() && rows > 1,
                scale,
                shift,
                mean,
            }));
        }
    }
    cases
}

fn gather() -> Vec<GatherCase> {
    let mut cases = Vec::new();
    for shape in [[1, 128], [37, 8], [130, 1152], [9, 4096]] {
        for (taps, weighted) in [(1, false), (1, true), (4, true), (3, false)] {
            for (bf16_source, accumulate) in [(true, false), (true, true), (false, false), (false, true)] {
                cases.push(GatherCase { shape, source_rows: 19, bf16_source, taps, weighted, accumulate });
            }
        }
    }
    cases
}

fn argmax() -> Vec<ArgmaxCase> {
    [5, 512, 1027, 151_936]
        .into_iter()
        .flat_map(|width| [1, 11].map(|rows| ArgmaxCase { shape: [rows, width] }))
        .collect()
}

fn top_k() -> Vec<TopKCase> {
    [([7, 5], 5), ([7, 380], 256), ([7, 1027], 50), ([2, 151_936], 20)]
        .map(|(shape, count)| TopKCase { shape, count })
        .into()
}

fn difference() -> Vec<DifferenceCase> {
    let shapes = [[1, 8], [9, 136], [21, 3072]];
    shapes.into_iter().flat_map(|shape| [false, true].map(|in_place| DifferenceCase { shape, in_place })).collect()
}

fn levels() -> Vec<LevelsCase> {
    [1, 256, 5003].map(|pixels| LevelsCase { pixels }).into()
}
