//! The flags that pick a model and a device.

use std::path::PathBuf;

use crate::backend::{Availability, DeviceId, Quantization};
use crate::engine::{Engine, Limits, LoraModule, Mode, Model};
use crate::weights::{Folder, Hub, Lora};
use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceChoice {
    /// CUDA if this build and this machine have it, else the CPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArguments {
    /// Where to run
    #[arg(long, default_value = "auto", ignore_case = true)]
    device: DeviceChoice,
    /// The most tokens in a context, which sizes the KV cache
    #[arg(long, default_value_t = Limits::default().max_model_len)]
    max_model_len: usize,
}

impl DeviceArguments {
    pub fn limits(&self) -> Limits {
        Limits { max_model_len: self.max_model_len, ..Limits::default() }
    }

    pub fn choose(&self) -> DeviceId {
        match self.device {
            DeviceChoice::Cpu => DeviceId::Cpu,
            DeviceChoice::Cuda => DeviceId::Cuda(0),
            DeviceChoice::Auto => match Availability::probe() {
                Availability::Ready => DeviceId::Cuda(0),
                Availability::NoGpu(_) => DeviceId::Cpu,
                Availability::Unusable(reason) => {
                    super::tell(format_args!("warning: running on the CPU: {reason}"));
                    DeviceId::Cpu
                }
            },
        }
    }

    pub fn load(&self, model: &Model) -> Result<Engine> {
        Engine::load(&self.choose().open()?, model, self.limits())
    }
}

/// For the commands that run many jobs at once.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct ServiceArguments {
    #[command(flatten)]
    device: DeviceArguments,
    /// Several GPUs of this machine, such as 0,1,2,3; each loads the whole model
    #[arg(long, value_delimiter = ',', conflicts_with = "device")]
    devices: Vec<usize>,
    /// The most jobs under way at once on a device [default: 64 on a GPU, 4 on the CPU]
    #[arg(long)]
    max_num_seqs: Option<usize>,
    /// The tokens of one prefill pass
    #[arg(long, default_value_t = Limits::default().max_num_batched_tokens)]
    max_num_batched_tokens: usize,
    /// The share of a device's free memory that the engine may fill
    #[arg(long, default_value_t = Limits::default().memory_utilization)]
    gpu_memory_utilization: f64,
}

impl ServiceArguments {
    /// For long jobs, whose warnings no one reads until the GPU's time is spent.
    pub fn refuse_idle_gpu(&self) -> Result<()> {
        if matches!(self.device.device, DeviceChoice::Auto)
            && self.devices.is_empty()
            && let Availability::Unusable(reason) = Availability::probe()
        {
            anyhow::bail!("{reason}; give --device cpu to run without the GPU");
        }
        Ok(())
    }

    pub fn choose(&self) -> Result<(Vec<DeviceId>, Limits)> {
        let mut devices: Vec<_> = self.devices.iter().copied().map(DeviceId::Cuda).collect();
        ensure!(
            (1..devices.len()).all(|index| !devices[..index].contains(&devices[index])),
            "--devices names a GPU twice"
        );
        if devices.is_empty() {
            devices.push(self.device.choose());
        }
        let limits = Limits {
            max_num_seqs: self.max_num_seqs.unwrap_or(if devices == [DeviceId::Cpu] { 4 } else { 64 }),
            max_num_batched_tokens: self.max_num_batched_tokens,
            memory_utilization: self.gpu_memory_utilization,
            ..self.device.limits()
        };
        limits.check()?;
        Ok((devices, limits))
    }
}

#[derive(clap::Args)]
pub struct QuantizationArguments {
    /// The precision of the large layers
    #[arg(long, default_value = "none", ignore_case = true)]
    pub quantization: Quantization,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct FlowModelArguments {
    /// Adapts the flow model; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<Lora>,
    /// A folder or a single weight file to use in place of the model's transformer
    #[arg(long, value_name = "PATH")]
    transformer: Option<PathBuf>,
    #[command(flatten)]
    precision: QuantizationArguments,
}

impl FlowModelArguments {
    pub fn adapt(&self, folder: Folder) -> Result<Model> {
        let mut model = Model { quantization: self.precision.quantization, ..Model::open(folder)? };
        model.loras.extend_from_slice(&self.lora);
        let locate = |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
        model.transformer = self.transformer.as_ref().map(locate).transpose()?;
        Ok(model)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A folder, a hub id, or a built-in name: nano, qwen or paper (random weights) [default: the embedded nano]
    #[arg(long)]
    model: Option<String>,
    /// Adapts the controller; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    controller_lora: Vec<Lora>,
    #[command(flatten)]
    flow: FlowModelArguments,
}

/// For the commands whose requests can name an adapter.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct AdapterArguments {
    /// Adapters that a row chooses by `lora`, and a request by `model`; those of one name are applied together
    #[arg(long, value_name = "NAME=FILE[:STRENGTH]", num_args = 1..)]
    lora_modules: Vec<LoraModule>,
}

impl AdapterArguments {
    /// They replace the manifest's of the same names.
    pub fn add_to(&self, mut model: Model) -> Model {
        model.lora_modules.retain(|own| self.lora_modules.iter().all(|given| given.name != own.name));
        model.lora_modules.extend_from_slice(&self.lora_modules);
        model
    }
}

impl ModelArguments {
    pub fn name(&self) -> &str {
        self.model.as_deref().unwrap_or("nano")
    }

    pub fn quantization(&self) -> Quantization {
        self.flow.precision.quantization
    }

    pub fn open(&self, mode: Option<Mode>) -> Result<Model> {
        self.open_from(&Hub::from_environment(), mode)
    }

    pub fn open_from(&self, hub: &Hub, mode: Option<Mode>) -> Result<Model> {
        let locate = |name| Folder::locate_with(name, hub);
        let mut model = self.flow.adapt(self.model.as_deref().map_or_else(|| Ok(Folder::nano()), locate)?)?;
        model.controller_loras.extend_from_slice(&self.controller_lora);
        Ok(if mode.unwrap_or(model.manifest.settings().mode) == Mode::Image {
            model.without_controller()
        } else {
            model
        })
    }
}
