//! Model files: folders, the Hugging Face hub, memory-mapped safetensors, and their way to a device.

mod checkpoint;
mod file;
mod folder;
mod fp8;
mod hub;
mod identity;
mod loader;
mod locate;
mod lora;
mod sampled_identity;
mod stored;

pub use checkpoint::{Checkpoint, VERSION_MARKER};
pub use folder::Folder;
pub use hub::{Hub, HubSettings};
pub use loader::{Bias, Loader, Resident};
pub use lora::Lora;
