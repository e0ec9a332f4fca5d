//! A CPU that runs out of memory or is lost on demand, for testing what lies above the backends.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::cpu::Cpu;
use super::ops::Op;
use super::{Backend, DType, Device, Executable, Memory, Tensor};

#[derive(Default)]
pub struct State {
    pub bytes: usize,
    pub peak_bytes: usize,
    pub most_bytes: Option<usize>,
    pub allocations: usize,
    /// By their numbers.
    pub failing_allocations: Range<usize>,
    pub is_lost: bool,
}

#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<State>>);

impl Faults {
    pub fn device(&self) -> Device {
        Device::new(Faulty { cpu: Cpu::new(None), faults: self.clone() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

struct Counted {
    memory: Arc<dyn Memory + Send + Sync>,
    bytes: usize,
    faults: Faults,
}

impl Memory for Counted {
    fn address(&self) -> u64 {
        self.memory.address()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.faults.state().bytes -= self.bytes;
    }
}

struct Faulty {
    cpu: Cpu,
    faults: Faults,
}

impl Backend for Faulty {
    fn kind(&self) -> &'static str {
        self.cpu.kind()
    }

    fn name(&self) -> String {
        self.cpu.name()
    }

    fn activation_type(&self) -> DType {
        self.cpu.activation_type()
    }

    fn quantised_weight_type(&self) -> Result<DType> {
        self.cpu.quantised_weight_type()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.cpu.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory + Send + Sync>> {
        let mut state = self.faults.state();
        state.allocations += 1;
        let fits = state.most_bytes.is_none_or(|most| state.bytes + bytes <= most);
        ensure!(fits && !state.failing_allocations.contains(&state.allocations), "out of memory");
        state.bytes += bytes;
        state.peak_bytes = state.peak_bytes.max(state.bytes);
        Ok(Arc::new(Counted { memory: self.cpu.allocate(bytes)?, bytes, faults: self.faults.clone() }))
    }

    fn write(&self, target: &Tensor, len: usize, grain: usize, fill: &dyn Fn(usize, &mut [u8])) -> Result<()> {
        self.synchronise().and_then(|()| self.cpu.write(target, len, grain, fill))
    }

    fn read(&self, source: &Tensor, grain: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        self.synchronise()?;
        // In small pieces, which a GPU gives only for large tensors.
        let (piece, mut bytes) = (grain * 3000_usize.div_ceil(grain), Vec::<u32>::new());
        self.cpu.read(source, grain, &mut |_, all| bytes = bytemuck::pod_collect_to_vec(all))?;
        let pieces = bytemuck::cast_slice(&bytes)[..source.bytes()].chunks(piece);
        pieces.enumerate().for_each(|(index, bytes)| take(index * piece, bytes));
        Ok(())
    }

    fn synchronise(&self) -> Result<()> {
        ensure!(!self.faults.state().is_lost, "the device is gone");
        Ok(())
    }

    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        self.cpu.copy(source, target)
    }

    fn pack(&self, device: &Device, rows: &[&[u8]], inputs: usize, dtype: DType) -> Result<Tensor> {
        self.cpu.pack(device, rows, inputs, dtype)
    }

    fn compile(&self, ops: &[Op]) -> Result<Box<dyn Executable>> {
        self.cpu.compile(ops)
    }

    fn time_copy(&self, bytes: usize, runs: u64) -> Result<Duration> {
        self.cpu.time_copy(bytes, runs)
    }
}
