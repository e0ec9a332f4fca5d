//! The Qwen-Image VAE on a single frame. Each half is a list of layers over `x`, which is `[pixels, channels]`.

mod layers;

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use image::RgbImage;

use super::config::VaeConfig;
use super::graph::{Graph, Passes, columns};
use super::latent::Latent;
use super::layers::{attention_flops, flops};
use crate::backend::ops::*;
use crate::backend::{DType, Device, ROW_ALIGNMENT, Tensor};
use crate::weights::{Checkpoint, Folder, Loader};
use layers::{Convolution, Layer, load_decoder, load_encoder};

/// The reference divides by `max(|x|, 1e-12)`, which only keeps zero from being divided by zero.
const EPSILON: f32 = 1e-26;
const COLOURS: usize = 3;

#[derive(Clone)]
struct Ports {
    input: Tensor,
    /// f32.
    output: Tensor,
    /// The decoder's output, as [`Levels`].
    levels: Option<Tensor>,
    output_size: [usize; 2],
    attended_pixels: usize,
    flops: f64,
}

/// Follows the picture's size through the layers.
struct Recorder<'a, 'b> {
    graph: &'a mut Graph<'b>,
    size: [usize; 2],
    attended_pixels: usize,
    flops: f64,
}

impl Recorder<'_, '_> {
    fn convolve(&mut self, convolution: &Convolution, input: &Tensor, output: Tensor, accumulate: bool) -> Tensor {
        let window = convolution.resample.map(|resample| Window { size: self.size, resample });
        self.size = window.map_or(self.size, Window::output_size);
        self.flops += (output.rows() / window.map_or(1, Window::phases)) as f64 * flops(&convolution.weight);
        self.graph.push(Op::Linear(Linear {
            accumulate,
            window,
            ..Linear::new(input, &convolution.weight, Activation::None, &output)
        }));
        output
    }

    fn convolve_into(&mut self, name: &'static str, convolution: &Convolution, input: &Tensor) -> Result<Tensor> {
        let [height, width] =
            convolution.resample.map_or(self.size, |resample| Window { size: self.size, resample }.output_size());
        let output = self.graph.activations(name, height * width, convolution.weight.outputs)?;
        Ok(self.convolve(convolution, input, output, false))
    }

    fn norm(&mut self, gamma: &Tensor, silu: bool, input: &Tensor) -> Result<Tensor> {
        let output = self.graph.activations("normed", input.rows(), input.cols())?;
        let (input, scale) = (input.clone(), gamma.clone().into());
        self.graph.push(Op::Norm(Norm {
            kind: NormKind::Rms,
            epsilon: EPSILON,
            input,
            scale,
            shift: None,
            silu,
            output: output.clone(),
        }));
        Ok(output)
    }

    fn levels(&mut self, pixels: &Tensor) -> Result<Tensor> {
        let output = self.graph.buffer("levels", DType::I32, 1, pixels.rows())?.reshape(pixels.rows(), 1, 1);
        self.graph.push(Op::Levels(Levels { pixels: pixels.clone(), output: output.clone() }));
        Ok(output)
    }

    fn record(mut self, half: Half, layers: &[Layer], channels: usize) -> Result<Ports> {
        let [sequences] = self.graph.tables([(1, columns::<JointSequence>())])?;
        let input = self.graph.activations("input", self.size[0] * self.size[1], channels)?;
        // `x` lives in one of two buffers, and moves to the other when its shape changes.
        let (mut x, mut spare, mut current) = (input.clone(), "even", "odd");
        for (index, layer) in layers.iter().enumerate() {
            self.graph.label(if half == Half::Encoder { "vae.encoder" } else { "vae.decoder" }, Some(index));
            match layer {
                Layer::Convolution(last) if index + 1 == layers.len() => {
                    // Rows as narrow as alignment allows, since there is one for every pixel.
                    let (rows, cols, stride) = (x.rows(), last.weight.outputs, last.weight.outputs.next_multiple_of(4));
                    let output = self.graph.buffer("output", DType::F32, 1, rows * stride)?.reshape(rows, cols, stride);
                    x = self.convolve(last, &x, output, false);
                }
                Layer::Convolution(convolution) => {
                    x = self.convolve_into(spare, convolution, &x)?;
                    (spare, current) = (current, spare);
                }
                Layer::Norm(gamma) => x = self.norm(gamma, true, &x)?,
                Layer::Resnet { norms, convolutions, shortcut } => {
                    let normed = self.norm(&norms[0], true, &x)?;
                    if let Some(shortcut) = shortcut {
                        x = self.convolve_into(spare, shortcut, &x)?;
                        (spare, current) = (current, spare);
                    }
                    let hidden = self.convolve_into(spare, &convolutions[0], &normed)?;
                    let normed = self.norm(&norms[1], true, &hidden)?;
                    x = self.convolve(&convolutions[1], &normed, x, true);
                }
                Layer::Attention { norm, qkv, out } => {
                    let normed = self.norm(norm, false, &x)?;
                    let (qkv, heads) =
                        (self.convolve_into(spare, qkv, &normed)?, Heads { query: 1, kv: 1, size: x.cols() });
                    self.attended_pixels = x.rows();
                    self.flops += attention_flops(x.rows().pow(2), x.cols());
                    let (sequences, output) = (sequences.clone(), normed.clone());
                    self.graph.push(Op::Attention(Attention {
                        qkv,
                        codes: None,
                        heads,
                        sequences,
                        longest: x.rows(),
                        output,
                    }));
                    x = self.convolve(out, &normed, x, true);
                }
            }
        }
        let levels = (half == Half::Decoder).then(|| self.levels(&x)).transpose()?;
        Ok(Ports {
            input,
            output: x,
            levels,
            output_size: self.size,
            attended_pixels: self.attended_pixels,
            flops: self.flops,
        })
    }
}

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum Half {
    Encoder,
    Decoder,
}

pub struct Vae {
    device: Device,
    pub config: VaeConfig,
    halves: [Vec<Layer>; 2],
    passes: Passes<(Half, [usize; 2]), Ports>,
}

impl Vae {
    pub fn load(device: &Device, folder: &Folder) -> Result<Self> {
        let (config, checkpoint) = (VaeConfig::read(folder)?, Checkpoint::open(folder)?);
        let loader = Loader::new(device, &checkpoint);
        let halves = [load_encoder(&loader, &config)?, load_decoder(&loader, &config)?];
        checkpoint.ensure_all_used(&["time_conv"])?;
        Ok(Self { device: device.clone(), config, halves, passes: Passes::new(device) })
    }

    /// Pixels in [-1, 1], with sides that are multiples of [`VaeConfig::scale`], to the normalised mean of their
    /// latent. Returns the FLOPs too.
    pub fn encode(&mut self, pixels: &Latent) -> Result<(Latent, f64)> {
        let Ports { output, output_size, flops, .. } = self.run(Half::Encoder, pixels)?;
        let mut latent =
            Latent { size: output_size, values: self.device.read_floats(&output.slice_cols(0..self.config.z_dim))? };
        let statistics = self.config.latents_mean.iter().zip(&self.config.latents_std).cycle();
        latent
            .values
            .iter_mut()
            .zip(statistics)
            .for_each(|(value, (mean, deviation))| *value = (*value - mean) / deviation);
        Ok((latent, flops))
    }

    pub fn decode(&mut self, latent: &Latent) -> Result<Decoded> {
        let statistics = self.config.latents_mean.iter().zip(&self.config.latents_std).cycle();
        let values =
            latent.values.iter().zip(statistics).map(|(value, (mean, deviation))| value * deviation + mean).collect();
        let Ports { output, levels, output_size, flops, .. } =
            self.run(Half::Decoder, &Latent { size: latent.size, values })?;
        let levels = levels.context("the decoder wrote no picture")?;
        Ok(Decoded { device: self.device.clone(), pixels: output, levels, size: output_size, flops })
    }

    pub fn release_buffers(&mut self) {
        self.passes.release();
    }

    fn run(&mut self, half: Half, input: &Latent) -> Result<Ports> {
        let (size, channels) = (input.size, input.channels());
        let pass = self.passes.get(&(half, size), |graph| {
            Recorder { graph, size, attended_pixels: 0, flops: 0.0 }.record(
                half,
                &self.halves[half as usize],
                channels.next_multiple_of(ROW_ALIGNMENT),
            )
        })?;
        let ports = &pass.ports;
        // The channels that only pad the input stay zero: this write clears all but the last pixel's.
        let last_pixel = ports.input.slice_rows(ports.input.rows() - 1..ports.input.rows());
        self.device.write_floats(&last_pixel, &vec![0.0; last_pixel.cols()])?;
        self.device.write_floats(&ports.input.slice_cols(0..channels), &input.values)?;
        pass.run(&[cast_slice(&[Span { start: 0, len: ports.attended_pixels as i32 }, Span::default()])])?;
        Ok(ports.clone())
    }
}

/// Pixels on the device, which last until the VAE's next pass.
pub struct Decoded {
    device: Device,
    /// f32 `[pixels, 3]`, not clamped.
    pub pixels: Tensor,
    levels: Tensor,
    pub size: [usize; 2],
    pub flops: f64,
}

impl Decoded {
    /// There is none if a value is not finite.
    pub fn picture(&self) -> Result<Option<RgbImage>> {
        let (mut picture, mut all_bits) = (RgbImage::new(self.size[1] as u32, self.size[0] as u32), 0);
        let pixels = picture.as_chunks_mut::<COLOURS>().0;
        self.device.visit_rows(&self.levels.bits_as_f32(), |first, words| {
            for (pixel, &word) in pixels[first..].iter_mut().zip(cast_slice::<_, i32>(words)) {
                pixel.copy_from_slice(&word.to_le_bytes()[..COLOURS]);
                all_bits |= word;
            }
        })?;
        Ok((all_bits >= 0).then_some(picture))
    }
}
