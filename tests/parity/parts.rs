//! The edit pipeline's parts, one at a time.

use serde::Deserialize;
use specflow::backend::{Device, Quantization};
use specflow::engine::{TextEncoder, fit};
use specflow::flow::{Drawing, Sampler, Schedule, Scheduler, Spectral, Step, shifted_sigmas};
use specflow::models::config::MmditConfig;
use specflow::models::latent::Latent;
use specflow::models::mmdit::Mmdit;
use specflow::models::vae::Vae;
use specflow::weights::Folder;

use crate::case::{Case, LIMITS, fixture, pipeline};
use crate::support::Tolerance;

on_every_device!(
    text_encoder_with_one_picture,
    text_encoder_with_two_pictures,
    transformer_2509,
    transformer_2511,
    vae
);

on_every_device!(fp8: text_encoder_in_fp8, transformer_in_fp8, transformer_with_attention_in_fp8);

fn text_encoder_in_fp8(device: &Device) {
    text_encoder_with_one_picture(device);
}

fn transformer_in_fp8(device: &Device) {
    transformer_2509(device);
}

fn transformer_with_attention_in_fp8(device: &Device) {
    transformer_2509(&device.with_quantization(Quantization::Fp8Attention).unwrap());
}

fn text_encoder(device: &Device, name: &'static str) {
    let (case, mut encoder) = (Case::open(name), TextEncoder::load(device, &pipeline(), LIMITS).unwrap());
    let shrink = |picture| encoder.conditioner.prompter.picture(fit(picture, case.get("encoder_area"))).unwrap();
    let pictures: Vec<_> = case.pictures().iter().map(shrink).collect();
    let prompt = encoder.conditioner.prompt(&case.get::<String>("prompt"), &pictures, true).unwrap();
    let mut found = Vec::new();
    encoder.encode(&[&prompt], |features, _| device.read_floats(features).map(|values| found = values)).unwrap();
    case.check(device, "embeddings", &found);
}

fn text_encoder_with_one_picture(device: &Device) {
    text_encoder(device, "text-encoder-one-picture");
}

fn text_encoder_with_two_pictures(device: &Device) {
    text_encoder(device, "text-encoder-two-pictures");
}

/// Where each value of a 16-channel latent lies in its tokens.
fn token_places([rows, cols]: [usize; 2]) -> impl Iterator<Item = usize> {
    (0..rows * cols * 64).map(move |index| {
        let (y, x, channel) = (index / 16 / (2 * cols), index / 16 % (2 * cols), index % 16);
        (y / 2 * cols + x / 2) * 64 + 4 * channel + 2 * (y % 2) + x % 2
    })
}

/// A dense Euler step that raises sigma by one adds exactly the network's output.
fn transformer(device: &Device, name: &'static str) {
    let case = Case::open(name);
    let folder = Folder::new(case.path("transformer"));
    let network = Mmdit::load(device, MmditConfig::read(&folder).unwrap(), &folder, &[]).unwrap();
    let mut sampler = Sampler::new(device, network).unwrap();
    let (grids, sigma): (Vec<[usize; 2]>, f32) = (case.get("grids"), case.get("sigma"));
    let (tokens, (text_shape, text)) = (case.tensor("tokens").1, case.tensor("text"));
    let (dense, mut first) = (Spectral::new(8, &[8], Schedule::Dense).unwrap(), 0);
    let workspaces = grids.iter().map(|&grid| {
        let values: Vec<f32> = token_places(grid).map(|place| tokens[first + place]).collect();
        first += values.len();
        sampler.workspaces.create(&Latent { size: grid.map(|tokens| 2 * tokens), values }, &dense).unwrap()
    });
    let workspaces: Vec<_> = workspaces.collect();
    let text = &sampler.keep_text(&device.floats(device.activation_type(), text_shape[1], &text).unwrap()).unwrap();
    let steps = &[Step { side: dense.block(), sigma, next_sigma: sigma + 1.0, gain: 1.0 }];
    let (workspace, references) = workspaces.split_first().unwrap();
    let drawing = Drawing {
        workspace,
        references,
        whole_references: false,
        steps,
        text,
        null_text: None,
        guidance: 1.0,
        rescale: false,
        step_cache: None,
    };
    sampler.step(&[drawing]).unwrap();

    let after = sampler.workspaces.read(&[workspace]).unwrap().remove(0).values;
    let mut output = vec![f32::NAN; after.len()];
    token_places(grids[0]).zip(after).for_each(|(place, value)| output[place] = value - tokens[place]);
    case.check(device, "output", &output);
}

fn transformer_2509(device: &Device) {
    transformer(device, "transformer");
}

fn transformer_2511(device: &Device) {
    transformer(device, "transformer-2511");
}

fn vae(device: &Device) {
    let (encoder, decoder) = (Case::open("vae-encoder"), Case::open("vae-decoder"));
    let mut vae = Vae::load(device, &Folder::new(fixture("edit/vae"))).unwrap();
    // The halves share buffers, so the second round meets the first one's leftovers.
    for _ in 0..2 {
        encoder.check(device, "latent", &vae.encode(&Latent::from_pixels(&encoder.picture())).unwrap().0.planar());
        let decoded = vae.decode(&decoder.latent("latent")).unwrap();
        decoder.check(
            device,
            "pixels",
            &Latent { size: decoded.size, values: device.read_floats(&decoded.pixels).unwrap() }.planar(),
        );
    }
}

#[test]
fn sigmas() {
    #[derive(Deserialize)]
    struct Row {
        tokens: usize,
        steps: usize,
        sigmas: Vec<f32>,
    }
    let (case, scheduler) = (Case::open("sigmas"), Scheduler::read(&Folder::new(fixture("edit/scheduler"))).unwrap());
    let check = |row: &Row, found: Vec<f64>| {
        Tolerance { worst: 1e-6, rms: 1e-6 }.check(
            "sigmas",
            &found.iter().map(|&sigma| sigma as f32).collect::<Vec<_>>(),
            &row.sigmas,
        );
    };
    case.get::<Vec<Row>>("published").iter().for_each(|row| check(row, scheduler.sigmas(row.steps, row.tokens)));
    case.get::<Vec<Row>>("lightning").iter().for_each(|row| check(row, shifted_sigmas(row.steps, 3.0)));
    assert_eq!(scheduler.sigmas(1, 4096), [1.0, 0.0]);
}
