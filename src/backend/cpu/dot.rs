//! bf16 dot products: AVX-512's `vdpbf16ps`, a model of it for any processor, and the rounding of their inputs.
//!
//! A word of 32 bits holds two neighbouring inputs, or their two weights. It travels as an f32, so the GEMM around the
//! instruction is the one that f32 weights use.

use anyhow::Result;
use pulp::Simd;

use super::kernel::{Kernel, Work};
use super::memory::Matrix;
use super::panels::{Step, Sums, Tile, widen};
use crate::backend::{Precision, Tensor};

#[derive(Clone, Copy)]
pub enum Dot {
    Modelled,
    #[cfg(target_arch = "x86_64")]
    Native(native::Instruction),
}

impl Dot {
    /// There is none for f32.
    pub fn choose(precision: Precision) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if precision != Precision::Float32
            && let Some(instruction) = *native::CHECKED
            && (precision == Precision::Bfloat16 || native::is_faster_than_f32())
        {
            return Some(Self::Native(instruction));
        }
        (precision == Precision::Bfloat16).then_some(Self::Modelled)
    }

    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, tile: &Tile, sums: &mut [Sums]) {
        match self {
            Self::Modelled => tile.multiply::<S, Model>(simd, sums),
            #[cfg(target_arch = "x86_64")]
            Self::Native(instruction) => instruction.multiply(tile, sums),
        }
    }
}

/// The instruction as Intel's manual defines it, but that it keeps subnormals.
struct Model;

impl<S: Simd> Step<S> for Model {
    #[inline(always)]
    fn add_product(simd: S, sums: S::f32s, inputs: S::f32s, weights: S::f32s) -> S::f32s {
        let (inputs, weights) = (widen(simd, inputs), widen(simd, weights));
        simd.mul_add_e_f32s(inputs[0], weights[0], simd.mul_add_e_f32s(inputs[1], weights[1], sums))
    }
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::{__cpuid, __m512, __m512bh, _mm512_dpbf16_ps};
    use std::mem::transmute;
    use std::sync::LazyLock;

    use half::bf16;
    use pulp::f32x16;
    use pulp::x86::V4;

    use super::Model;
    use crate::backend::cpu::panels::{PANEL, Step, Sums, Tile};
    use crate::backend::cpu::vector::TILE_ROWS;

    /// Proof that the processor has it.
    #[derive(Clone, Copy)]
    pub struct Instruction(V4);

    /// There is none unless it gives what the model gives.
    pub static CHECKED: LazyLock<Option<Instruction>> = LazyLock::new(|| {
        let simd = V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16"))?;
        Some(Instruction(simd)).filter(|instruction| instruction.matches_model())
    });

    /// Intel's cores have the instruction too, but are reported to run it at half the speed of their f32 FMAs.
    pub fn is_faster_than_f32() -> bool {
        __cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }

    struct Native;

    impl Step<V4> for Native {
        #[inline(always)]
        fn add_product(_: V4, sums: f32x16, inputs: f32x16, weights: f32x16) -> f32x16 {
            // SAFETY: only `Instruction::multiply` gets here, and all these types are 64 bytes of plain data.
            unsafe {
                let [inputs, weights] = transmute::<[f32x16; 2], [__m512bh; 2]>([inputs, weights]);
                transmute::<__m512, f32x16>(_mm512_dpbf16_ps(transmute::<f32x16, __m512>(sums), inputs, weights))
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    fn multiply(simd: V4, tile: &Tile, sums: &mut [Sums]) {
        tile.multiply::<V4, Native>(simd, sums);
    }

    impl Instruction {
        pub fn multiply(self, tile: &Tile, sums: &mut [Sums]) {
            // SAFETY: `CHECKED` makes the only instance, after it has detected these features.
            unsafe { multiply(self.0, tile, sums) }
        }

        /// Small integers make every sum exact, so the order in which a processor adds does not matter.
        fn matches_model(self) -> bool {
            const DEPTH: usize = 5;
            let value = |index: usize| u32::from(bf16::from_f32((index * index % 251) as f32 - 125.0).to_bits());
            let word = |index: usize| value(2 * index) | value(2 * index + 1) << 16;
            let panel: Vec<u32> = (0..DEPTH * PANEL).map(word).collect();
            let inputs: Vec<f32> = (7..7 + DEPTH * TILE_ROWS).map(word).map(f32::from_bits).collect();
            let rows = std::array::from_fn(|row| &inputs[row * DEPTH..][..DEPTH]);
            itertools::iproduct!(1..=TILE_ROWS, [PANEL / 2, PANEL]).all(|(count, outputs)| {
                let tile = Tile { rows, panel: &panel, outputs, inputs: 0..DEPTH, all_inputs: DEPTH, starts: true };
                let [mut found, mut expected] = [[[0.0; PANEL]; TILE_ROWS]; 2];
                self.multiply(&tile, &mut found[..count]);
                tile.multiply::<V4, Model>(self.0, &mut expected[..count]);
                found == expected
            })
        }
    }
}

/// Rounds a GEMM's input to bf16, once for all of its panels. An item is a row.
pub struct Rounding {
    input: Matrix<f32>,
    /// Its rows are whole words.
    output: Matrix<u16>,
}

impl Rounding {
    pub fn new(input: &Tensor, output: &Tensor) -> Self {
        Self { input: Matrix::new(input), output: Matrix::new(output) }
    }
}

impl Kernel for Rounding {
    fn work(&self) -> Work {
        Work::rows(self.input.rows(), self.input.cols())
    }

    #[inline(always)]
    fn run<S: Simd>(&self, _: S, row: usize, _: &mut [f32]) -> Result<()> {
        let (rounded, padding) = self.output.row_mut(row).split_at_mut(self.input.cols());
        // This is `bf16::from_f32` without its branches, so that it is vectorised.
        for (rounded, value) in rounded.iter_mut().zip(self.input.row(row)) {
            let bits = if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() };
            *rounded = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
        }
        padding.fill(0);
        Ok(())
    }
}
