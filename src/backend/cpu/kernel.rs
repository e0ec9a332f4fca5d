//! What an op gives the scheduler: independent items, and code that runs them on any instruction set.

use std::ops::Range;

use anyhow::Result;
use pulp::{Arch, Simd, WithSimd};

/// Roughly what one core does in a nanosecond. These only decide how finely work is split.
pub const MULTIPLY_ADDS_PER_NANO: usize = 64;
pub const ELEMENTS_PER_NANO: usize = 4;

#[derive(Clone, Copy)]
pub struct Work {
    pub items: usize,
    /// An estimate for all items on one core.
    pub nanos: usize,
    /// The floats of scratch memory that a thread needs.
    pub scratch: usize,
}

impl Work {
    /// An item for each row, and a few passes over it.
    pub fn rows(rows: usize, width: usize) -> Self {
        Self { items: rows, nanos: rows * width / ELEMENTS_PER_NANO, scratch: 0 }
    }
}

pub trait Kernel: Sync {
    /// Asked at the start of every run, so it may follow the tables.
    fn work(&self) -> Work;

    /// `scratch` is aligned to a cache line and holds leftovers. This and all that it calls with `simd` must be
    /// `#[inline(always)]`: only code that is inlined into the dispatcher is compiled for the instruction set.
    fn run<S: Simd>(&self, simd: S, item: usize, scratch: &mut [f32]) -> Result<()>;
}

/// A [`Kernel`] as a trait object.
pub trait AnyKernel: Sync {
    fn plan(&self) -> Work;

    /// The file that it is in.
    fn source(&self) -> String;

    fn dispatch(&self, arch: Arch, items: Range<usize>, scratch: &mut [f32]) -> Result<()>;
}

struct Call<'a, K> {
    kernel: &'a K,
    items: Range<usize>,
    scratch: &'a mut [f32],
}

impl<K: Kernel> WithSimd for Call<'_, K> {
    type Output = Result<()>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        for item in self.items {
            self.kernel.run(simd, item, self.scratch)?;
        }
        Ok(())
    }
}

impl<K: Kernel> AnyKernel for K {
    fn plan(&self) -> Work {
        self.work()
    }

    fn source(&self) -> String {
        let modules =
            std::any::type_name::<K>().split("::").skip(1).take_while(|name| name.starts_with(char::is_lowercase));
        format!("src/{}.rs", modules.collect::<Vec<_>>().join("/"))
    }

    fn dispatch(&self, arch: Arch, items: Range<usize>, scratch: &mut [f32]) -> Result<()> {
        arch.dispatch(Call { kernel: self, items, scratch })
    }
}
