//! The layers of each half, from a checkpoint.
//!
//! The convolutions are causal in time and padded with zero frames, so only their last time slice meets a still
//! picture.

use anyhow::Result;

use super::COLOURS;
use crate::backend::ops::{Resample, Weight, Window};
use crate::backend::{DType, ROW_ALIGNMENT, Tensor};
use crate::models::config::VaeConfig;
use crate::weights::{Bias, Loader};

pub(super) struct Convolution {
    pub weight: Weight,
    /// A 1 x 1 convolution has none.
    pub resample: Option<Resample>,
}

impl Convolution {
    /// `shape` is the stored one: outputs, channels, perhaps time, then the kernel's two sides.
    fn load(loader: &Loader, module: &str, shape: &[usize], resample: Option<Resample>) -> Result<Self> {
        let (outputs, channels, all_taps) = (shape[0], shape[1], shape[2..].iter().product::<usize>());
        let (taps, padded) =
            (if resample.is_some() { Window::TAPS } else { 1 }, channels.next_multiple_of(ROW_ALIGNMENT));
        let stored = loader.weight_bytes(module, shape)?;
        let mut matrix = Vec::new();
        for kernels in stored.as_chunks::<2>().0.chunks(channels * all_taps) {
            for tap in all_taps - taps..all_taps {
                matrix.extend(
                    (0..padded).map(|channel| kernels.get(channel * all_taps + tap).copied().unwrap_or_default()),
                );
            }
        }
        let bias = loader.bias(module, outputs, Bias::With)?;
        let assemble = if resample == Some(Resample::Double) { Loader::upsampling } else { Loader::assemble };
        Ok(Self { weight: assemble(loader, matrix.as_flattened(), outputs, taps * padded, bias.as_deref())?, resample })
    }

    fn causal(loader: &Loader, module: &str, channels: usize, outputs: usize) -> Result<Self> {
        Self::load(loader, module, &[outputs, channels, 3, 3, 3], Some(Resample::Same))
    }

    fn pointwise(loader: &Loader, module: &str, channels: usize, outputs: usize) -> Result<Self> {
        Self::load(loader, module, &[outputs, channels, 1, 1, 1], None)
    }
}

pub(super) enum Layer {
    Convolution(Convolution),
    /// With a SiLU.
    Norm(Tensor),
    Resnet {
        norms: [Tensor; 2],
        convolutions: Box<[Convolution; 2]>,
        shortcut: Option<Convolution>,
    },
    Attention {
        norm: Tensor,
        qkv: Convolution,
        out: Convolution,
    },
}

fn load_norm(loader: &Loader, module: &str, shape: &[usize]) -> Result<Tensor> {
    loader.device.floats(DType::F32, shape[0], &loader.at(module).floats("gamma", shape)?)
}

impl Layer {
    fn resnet(loader: &Loader, channels: usize, outputs: usize) -> Result<Self> {
        Ok(Self::Resnet {
            norms: [
                load_norm(loader, "norm1", &[channels, 1, 1, 1])?,
                load_norm(loader, "norm2", &[outputs, 1, 1, 1])?,
            ],
            convolutions: Box::new([
                Convolution::causal(loader, "conv1", channels, outputs)?,
                Convolution::causal(loader, "conv2", outputs, outputs)?,
            ]),
            shortcut: (channels != outputs)
                .then(|| Convolution::pointwise(loader, "conv_shortcut", channels, outputs))
                .transpose()?,
        })
    }

    fn resample(loader: &Loader, channels: usize, outputs: usize, resample: Resample) -> Result<Self> {
        Convolution::load(loader, "resample.1", &[outputs, channels, 3, 3], Some(resample)).map(Self::Convolution)
    }

    fn middle(half: &Loader, width: usize) -> Result<[Self; 3]> {
        let loader = half.at("mid_block.attentions.0");
        let attention = Self::Attention {
            norm: load_norm(&loader, "norm", &[width, 1, 1])?,
            qkv: Convolution::load(&loader, "to_qkv", &[3 * width, width, 1, 1], None)?,
            out: Convolution::load(&loader, "proj", &[width, width, 1, 1], None)?,
        };
        let resnet = |index| Self::resnet(&half.at("mid_block.resnets").at(index), width, width);
        Ok([resnet(0)?, attention, resnet(1)?])
    }

    fn ending(half: &Loader, width: usize, outputs: usize) -> Result<[Self; 2]> {
        let convolution = Convolution::causal(half, "conv_out", width, outputs)?;
        Ok([Self::Norm(load_norm(half, "norm_out", &[width, 1, 1, 1])?), Self::Convolution(convolution)])
    }
}

pub(super) fn load_encoder(root: &Loader, config: &VaeConfig) -> Result<Vec<Layer>> {
    let (half, moments) = (root.at("encoder"), 2 * config.z_dim);
    let mut width = config.base_dim;
    let mut layers = vec![Layer::Convolution(Convolution::causal(&half, "conv_in", COLOURS, width)?)];
    let block = |layers: &[Layer]| half.at("down_blocks").at(layers.len() - 1);
    for (stage, multiple) in config.dim_mult.iter().enumerate() {
        if stage > 0 {
            layers.push(Layer::resample(&block(&layers), width, width, Resample::Halve)?);
        }
        for _ in 0..config.num_res_blocks {
            layers.push(Layer::resnet(&block(&layers), width, config.base_dim * multiple)?);
            width = config.base_dim * multiple;
        }
    }
    layers.extend(Layer::middle(&half, width)?);
    layers.extend(Layer::ending(&half, width, moments)?);
    layers.push(Layer::Convolution(Convolution::pointwise(root, "quant_conv", moments, moments)?));
    Ok(layers)
}

pub(super) fn load_decoder(root: &Loader, config: &VaeConfig) -> Result<Vec<Layer>> {
    let (half, stages) = (root.at("decoder"), config.dim_mult.len());
    let mut width = config.base_dim * config.dim_mult[stages - 1];
    let mut layers = vec![
        Layer::Convolution(Convolution::pointwise(root, "post_quant_conv", config.z_dim, config.z_dim)?),
        Layer::Convolution(Convolution::causal(&half, "conv_in", config.z_dim, width)?),
    ];
    layers.extend(Layer::middle(&half, width)?);
    for (stage, multiple) in config.dim_mult.iter().rev().enumerate() {
        let block = half.at("up_blocks").at(stage);
        for index in 0..=config.num_res_blocks {
            layers.push(Layer::resnet(&block.at("resnets").at(index), width, config.base_dim * multiple)?);
            width = config.base_dim * multiple;
        }
        if stage + 1 < stages {
            layers.push(Layer::resample(&block.at("upsamplers.0"), width, width / 2, Resample::Double)?);
            width /= 2;
        }
    }
    layers.extend(Layer::ending(&half, width, COLOURS)?);
    Ok(layers)
}
