//! A progressive start from noise, which no stock library has. Gaussian data has an exact velocity, so it is the
//! oracle.

use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use specflow::backend::Device;
use specflow::backend::ops::dct_basis;
use specflow::engine::{EditRequest, Engine, FlowSettings};
use specflow::flow::{Detail, Schedule, Spectral, Workspaces, shifted_sigmas};
use specflow::models::latent::Latent;

use crate::case::{Case, LIMITS, pipeline};

on_every_device!(each_band_starts_with_its_own_noise, progressive_edits_cost_less);

const BLOCK: usize = 8;
const SIDE: usize = 256;

/// Of one frequency, over all blocks.
fn deviation(latent: &Latent, [u, v]: [usize; 2]) -> f32 {
    let (basis, blocks) = (dct_basis(BLOCK), SIDE / BLOCK);
    let coefficient = |block: usize| -> f32 {
        let pixel =
            |y: usize, x: usize| latent.values[(block / blocks * BLOCK + y) * SIDE + block % blocks * BLOCK + x];
        (0..BLOCK * BLOCK)
            .map(|at| basis[u * BLOCK + at / BLOCK] * basis[v * BLOCK + at % BLOCK] * pixel(at / BLOCK, at % BLOCK))
            .sum()
    };
    ((0..blocks * blocks).map(|block| coefficient(block).powi(2)).sum::<f32>() / (blocks * blocks) as f32).sqrt()
}

fn each_band_starts_with_its_own_noise(device: &Device) {
    let spectral = Spectral::new(BLOCK, &[2, 4, 8], Schedule::Linear).unwrap();
    let mut steps = spectral.steps(&shifted_sigmas(5, 1.0), Detail::Mid);
    let bands = spectral.start_from_noise(&mut steps);
    let (mut workspaces, random) = (Workspaces::new(device, 1).unwrap(), rand_chacha::ChaCha8Rng::seed_from_u64(0));
    let draw = |size| Ok(Latent { size, values: StandardNormal.sample_iter(random).take(SIDE * SIDE).collect() });
    let workspace = workspaces.create_noise([SIDE; 2], &spectral, &bands, draw).unwrap();
    let latent = workspaces.read(&[&workspace]).unwrap().remove(0);

    // The side doubles at sigma 0.6, so everything is divided by 1.6 and the level becomes 0.75.
    assert_eq!((steps[1].gain, steps[2].sigma), (0.625, 0.75));
    for (frequency, expected) in
        [([0, 0], 4.0), ([1, 1], 4.0), ([0, 2], 1.5), ([3, 3], 1.5), ([4, 0], 0.0), ([7, 7], 0.0)]
    {
        let found = deviation(&latent, frequency);
        assert!((found - expected).abs() <= 0.08 * expected + 1e-5, "{frequency:?} has {found}");
    }
}

fn progressive_edits_cost_less(device: &Device) {
    let (case, model) = (Case::open("edit-one-picture"), pipeline());
    let mut engine = Engine::load(device, &model, LIMITS).unwrap();
    let mut edit = |schedule, whole_references, seed| {
        let settings = FlowSettings {
            schedule,
            whole_references,
            seed,
            steps: 5,
            resize: false,
            ..model.manifest.settings().flow
        };
        let edit = EditRequest {
            n: 1,
            pictures: case.pictures(),
            prompt: case.get("prompt"),
            width: Some(80),
            height: Some(48),
            settings,
            noise: None,
        };
        engine.edit(edit, || {}).unwrap()
    };
    let (cosine, whole, dense) =
        (edit(Schedule::Cosine, false, 1), edit(Schedule::Cosine, true, 1), edit(Schedule::Dense, false, 1));
    assert!(cosine.flops < whole.flops && cosine.flops < dense.flops);
    assert_eq!(cosine.picture.dimensions(), (80, 48));
    assert_eq!(cosine.picture, edit(Schedule::Cosine, false, 1).picture);
    assert_ne!(cosine.picture, edit(Schedule::Cosine, false, 2).picture);
}
