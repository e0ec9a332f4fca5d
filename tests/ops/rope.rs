use specflow::backend::ops::{HEAD_SIZES, Heads, Pairing};

use specflow::backend::cases::Vectors;
use specflow::backend::cases::rope::{RotateCase, RotationsCase, Stored};

on_every_device!(cases: rotations, rotate);

fn rotations() -> Vec<RotationsCase> {
    let cases = |size: usize| {
        [(1, 0..9), (77, -64..64), (300, -30_000..30_001)].map(|(rows, positions)| RotationsCase {
            rows,
            pairs: size / 2,
            positions,
        })
    };
    HEAD_SIZES.into_iter().flat_map(cases).collect()
}

fn rotate() -> Vec<RotateCase> {
    let mut shapes = [(1, 4, 2), (37, 3, 3), (130, 7, 1), (5, 24, 24), (9, 32, 8)].into_iter().cycle();
    let mut cases = Vec::new();
    for size in HEAD_SIZES {
        for pairing in [Pairing::Adjacent, Pairing::Halves] {
            for norm in [None, Some(Vectors::One), Some(Vectors::Indexed)] {
                let appends = [None, Some(Stored::EveryRow), Some(Stored::SomeRows)];
                for (append, (rows, query, kv)) in appends.into_iter().zip(&mut shapes) {
                    cases.push(RotateCase { rows, heads: Heads { query, kv, size }, pairing, norm, append });
                }
            }
        }
    }
    cases
}
