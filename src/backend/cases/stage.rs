//! Makes the tensors of a case. The same calls give the same values on every device, all exact in bf16.

use std::ops::Range;
use std::sync::LazyLock;

use crate::backend::ops::{Lookup, Span, Weight};
use crate::backend::{DType, Device, ROW_ALIGNMENT, Tensor, fp8};
use anyhow::Result;
use bytemuck::cast_slice;
use half::bf16;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Vectors;

/// A NaN that no arithmetic produces, so an element that still holds it was not written.
pub const POISON: f32 = f32::from_bits(0x7fd5_0000);
const GUARD_ROWS: usize = 4;
const INDEXED_VECTORS: usize = 3;

/// Drawn once and read in a circle. The length is prime, so that no two rows of a matrix line up.
static NORMAL_SAMPLES: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut sample = || {
        let (radius, turn): (f32, f32) = (random.random(), random.random());
        (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f32::consts::TAU * turn).cos()
    };
    (0..262_139).map(|_| sample()).collect()
});

#[derive(Clone, Copy, Debug)]
pub struct Normal {
    pub mean: f32,
    pub deviation: f32,
}

impl Normal {
    pub const UNIT: Self = Self { mean: 0.0, deviation: 1.0 };
    pub const NEAR_ONE: Self = Self { mean: 1.0, deviation: 0.25 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Tensors are strided views, with NaN around them and wherever the op must not look.
    Checking,
    /// Tensors are laid out as a model's are, and filled as quickly as possible.
    Timing,
}

/// A tensor that the op writes.
pub struct Output {
    pub name: &'static str,
    /// The tensor and its guards.
    pub frame: Tensor,
    /// The row and the column of `frame` at which the tensor starts.
    pub origin: [usize; 2],
    /// Columns of the tensor that may end up holding anything.
    pub unspecified: Range<usize>,
    /// For an e4m3 tensor of quantised rows, their width. Any other e4m3 tensor holds plain codes.
    pub quantised_width: Option<usize>,
}

impl Output {
    /// The values of the frame. Scales and padding read as zero.
    pub fn read(&self, device: &Device) -> Result<Vec<f32>> {
        let Some(width) = self.quantised_width else { return read_extent(device, &self.frame) };
        let (bytes, stride) = (device.read::<u8>(&self.frame)?, self.frame.stride());
        let mut values = vec![0.0; bytes.len()];
        for (row, values) in bytes.chunks(stride).zip(values.chunks_mut(stride)) {
            fp8::dequantise_row(row, &mut values[..width]);
        }
        Ok(values)
    }
}

/// The values of a weight, which its packed form hides. Its rows are windows on one run of samples.
pub struct PlainWeight {
    samples: Vec<bf16>,
    starts: Vec<usize>,
    inputs: usize,
}

impl PlainWeight {
    pub fn rows(&self) -> impl Iterator<Item = &[bf16]> {
        self.starts.iter().map(|&start| &self.samples[start..start + self.inputs])
    }
}

pub struct Stage {
    pub device: Device,
    pub outputs: Vec<Output>,
    /// In the order in which they were made.
    pub weights: Vec<PlainWeight>,
    purpose: Purpose,
    random: ChaCha8Rng,
}

/// The extent of a tensor, gaps included. Poison stays poison in a table of integers too.
pub fn read_extent(device: &Device, tensor: &Tensor) -> Result<Vec<f32>> {
    let from_integer = |value: i32| if value as u32 == POISON.to_bits() { POISON } else { value as f32 };
    Ok(match tensor.dtype() {
        DType::F32 => device.read(tensor)?,
        DType::Bf16 => device.read::<bf16>(tensor)?.into_iter().map(bf16::to_f32).collect(),
        DType::E4m3 => device.read::<u8>(tensor)?.into_iter().map(|code| fp8::VALUES[usize::from(code)]).collect(),
        DType::I32 => device.read(tensor)?.into_iter().map(from_integer).collect(),
    })
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let to_integer = |value: &f32| if value.is_nan() { value.to_bits() as i32 } else { *value as i32 };
    match dtype {
        DType::F32 => cast_slice(values).to_vec(),
        DType::Bf16 => cast_slice(&values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>()).to_vec(),
        DType::E4m3 => values.iter().copied().map(fp8::encode).collect(),
        DType::I32 => cast_slice(&values.iter().map(to_integer).collect::<Vec<_>>()).to_vec(),
    }
}

pub fn write_extent(device: &Device, tensor: &Tensor, values: &[f32]) -> Result<()> {
    device.write(tensor, &encode(tensor.dtype(), values))
}

impl Stage {
    pub fn new(device: &Device, purpose: Purpose) -> Self {
        let random = ChaCha8Rng::seed_from_u64(1);
        Self { device: device.clone(), outputs: Vec::new(), weights: Vec::new(), purpose, random }
    }

    pub fn activations(&self) -> DType {
        self.device.activation_type()
    }

    pub fn pick(&mut self, range: Range<i32>) -> i32 {
        self.random.random_range(range)
    }

    pub fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        order.shuffle(&mut self.random);
        order
    }

    /// A little unused room, when checking.
    pub fn gap(&mut self) -> usize {
        if self.purpose == Purpose::Checking { self.pick(0..4) as usize } else { 0 }
    }

    /// Lays out runs of these lengths in any order, with gaps of whole `unit`s. Also returns the room they need.
    pub fn scatter(&mut self, lengths: &[usize], unit: usize) -> (Vec<Span>, usize) {
        let (mut spans, mut end) = (vec![Span::default(); lengths.len()], 0);
        for index in self.shuffled(lengths.len()) {
            let start = end + self.gap() * unit;
            spans[index] = Span { start: start as i32, len: lengths[index] as i32 };
            end = start + lengths[index];
        }
        (spans, end.max(1))
    }

    fn samples(&mut self, normal: Normal) -> impl Iterator<Item = f32> + use<> {
        let start = self.pick(0..NORMAL_SAMPLES.len() as i32) as usize;
        let circle = NORMAL_SAMPLES[start..].iter().chain(NORMAL_SAMPLES.iter().cycle());
        circle.map(move |sample| bf16::from_f32(normal.mean + normal.deviation * sample).to_f32())
    }

    /// A tensor of samples, or else of `guard`, and the frame around it. One column makes a gapless tensor.
    fn framed(
        &mut self,
        dtype: DType,
        [rows, cols]: [usize; 2],
        fill: Option<Normal>,
        guard: f32,
    ) -> Result<[Tensor; 2]> {
        let [top, left] = self.origin(cols);
        let stride = if cols == 1 { 1 } else { cols.next_multiple_of(ROW_ALIGNMENT) + 2 * left };
        let memory = self.device.column(dtype, (rows + 2 * top) * stride)?;
        let frame = memory.reshape(rows + 2 * top, stride, stride);
        if self.purpose == Purpose::Checking {
            let mut values = vec![guard; frame.extent()];
            if let Some(mut samples) = fill.map(|normal| self.samples(normal)) {
                for row in values.chunks_mut(stride).skip(top).take(rows) {
                    row[left..left + cols].iter_mut().zip(&mut samples).for_each(|(value, sample)| *value = sample);
                }
            }
            write_extent(&self.device, &frame, &values)?;
        } else if let Some(normal) = fill {
            self.tile(&memory, normal)?;
        }
        Ok([frame.slice_rows(top..top + rows).slice_cols(left..left + cols), frame])
    }

    fn origin(&self, cols: usize) -> [usize; 2] {
        match self.purpose {
            Purpose::Checking => [GUARD_ROWS, if cols == 1 { 0 } else { ROW_ALIGNMENT }],
            Purpose::Timing => [0, 0],
        }
    }

    /// Fills a column by repeating one block of samples.
    fn tile(&mut self, column: &Tensor, normal: Normal) -> Result<()> {
        let len = column.rows().min(4 * NORMAL_SAMPLES.len());
        let block = encode(column.dtype(), &self.samples(normal).take(len).collect::<Vec<_>>());
        (0..column.rows()).step_by(len.max(1)).try_for_each(|first| {
            let part = column.slice_rows(first..column.rows().min(first + len));
            self.device.write(&part, &block[..part.rows() * part.dtype().bytes()])
        })
    }

    pub fn input(&mut self, dtype: DType, shape: [usize; 2], normal: Normal) -> Result<Tensor> {
        let [tensor, _] = self.framed(dtype, shape, Some(normal), f32::NAN)?;
        Ok(tensor)
    }

    /// Holds samples if the op also reads it, and poison if not.
    pub fn output(&mut self, name: &'static str, dtype: DType, shape: [usize; 2], is_read: bool) -> Result<Tensor> {
        self.watched(name, dtype, shape, is_read.then_some(Normal::UNIT), 0..0)
    }

    /// Activations that the op reads and writes.
    pub fn updated(&mut self, name: &'static str, shape: [usize; 2], normal: Normal) -> Result<Tensor> {
        self.watched(name, self.activations(), shape, Some(normal), 0..0)
    }

    /// Activations that may end up holding anything.
    pub fn scratch(&mut self, name: &'static str, shape: [usize; 2], normal: Normal) -> Result<Tensor> {
        self.watched(name, self.activations(), shape, Some(normal), 0..shape[1])
    }

    fn watched(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: [usize; 2],
        fill: Option<Normal>,
        unspecified: Range<usize>,
    ) -> Result<Tensor> {
        let [tensor, frame] = self.framed(dtype, shape, fill, POISON)?;
        self.outputs.push(Output { name, frame, origin: self.origin(shape[1]), unspecified, quantised_width: None });
        Ok(tensor)
    }

    pub fn watch_codes(&mut self, codes: &Tensor, quantised_width: Option<usize>) {
        self.outputs.push(Output {
            name: "codes",
            frame: codes.clone(),
            origin: [0, 0],
            unspecified: 0..0,
            quantised_width,
        });
    }

    pub fn quantised_output(&mut self, [rows, width]: [usize; 2]) -> Result<Tensor> {
        let output = self.device.zeros(DType::E4m3, rows, fp8::quantised_cols(width))?;
        self.watch_codes(&output, Some(width));
        Ok(output)
    }

    /// When checking, lets `change` rewrite each row.
    pub fn edit(&self, tensor: &Tensor, mut change: impl FnMut(usize, &mut [f32])) -> Result<()> {
        if self.purpose == Purpose::Timing {
            return Ok(());
        }
        let mut values = read_extent(&self.device, tensor)?;
        values
            .chunks_mut(tensor.stride())
            .enumerate()
            .for_each(|(row, values)| change(row, &mut values[..tensor.cols()]));
        write_extent(&self.device, tensor, &values)
    }

    /// When checking, fills every row outside `kept` with `nan`.
    pub fn spoil(&self, tensor: &Tensor, nan: f32, kept: impl IntoIterator<Item = Span>) -> Result<()> {
        if self.purpose == Purpose::Timing {
            return Ok(());
        }
        let mut is_kept = vec![false; tensor.rows()];
        kept.into_iter().for_each(|span| is_kept[span.start as usize..][..span.len as usize].fill(true));
        self.edit(tensor, |row, values| values.iter_mut().filter(|_| !is_kept[row]).for_each(|value| *value = nan))
    }

    /// A table with `cols` columns. When checking, it is cut from a wider one.
    pub fn integers(&self, cols: usize, values: &[i32]) -> Result<Tensor> {
        let margin = usize::from(self.purpose == Purpose::Checking);
        let padded: Vec<_> = values.chunks(cols).flat_map(|row| [0].iter().take(margin).chain(row)).copied().collect();
        let wide = self.device.table(&padded)?.reshape(values.len() / cols, margin + cols, margin + cols);
        Ok(wide.slice_cols(margin..margin + cols))
    }

    pub fn random_integers(&mut self, [rows, cols]: [usize; 2], range: Range<i32>) -> Result<Tensor> {
        let values: Vec<_> = (0..rows * cols).map(|_| self.pick(range.clone())).collect();
        self.integers(cols, &values)
    }

    pub fn lookup(&mut self, vectors: Vectors, [rows, cols]: [usize; 2], normal: Normal) -> Result<Lookup> {
        if vectors == Vectors::One {
            return Ok(self.input(DType::F32, [1, cols], normal)?.into());
        }
        let index = Some(self.random_integers([rows, 1], 0..INDEXED_VECTORS as i32)?);
        Ok(Lookup { table: self.input(DType::F32, [INDEXED_VECTORS, cols], normal)?, index })
    }

    /// Scaled so that it turns unit inputs into unit outputs.
    fn plain_weight(&mut self, outputs: usize, inputs: usize, mean_in_deviations: f32) -> PlainWeight {
        const START_STEP: usize = 3;
        let deviation = (inputs as f32).sqrt().recip();
        let normal = Normal { mean: mean_in_deviations * deviation, deviation };
        let samples = self.samples(normal).take(START_STEP * outputs + inputs).map(bf16::from_f32).collect();
        let starts = self.shuffled(outputs).into_iter().map(|place| START_STEP * place).collect();
        PlainWeight { samples, starts, inputs }
    }

    /// Its plain values are those of its codes.
    pub fn quantised_weight(&mut self, outputs: usize, inputs: usize, mean_in_deviations: f32) -> Result<Weight> {
        let plain = self.plain_weight(outputs, inputs, mean_in_deviations);
        let weight = self.device.quantised_weight(&plain.rows().map(cast_slice).collect::<Vec<_>>(), inputs, None)?;
        if self.purpose == Purpose::Checking {
            let samples = plain.rows().flat_map(|row| {
                let values = row.iter().map(|value| value.to_f32());
                let inverse = fp8::scale_of(values.clone()).recip();
                values.map(move |value| bf16::from_f32(fp8::VALUES[usize::from(fp8::encode(value * inverse))]))
            });
            let starts = (0..outputs).map(|output| output * inputs).collect();
            self.weights.push(PlainWeight { samples: samples.collect(), starts, inputs });
        }
        Ok(weight)
    }

    /// Its plain values are the 3 x 3 taps from before they are folded.
    pub fn upsampling_weight(&mut self, outputs: usize, inputs: usize) -> Result<Weight> {
        let plain = self.plain_weight(outputs, inputs, 0.0);
        let weight = self.device.upsampling_weight(&plain.rows().map(cast_slice).collect::<Vec<_>>(), inputs, None)?;
        self.weights.push(plain);
        Ok(weight)
    }

    pub fn weight(&mut self, outputs: usize, inputs: usize) -> Result<Weight> {
        let plain = self.plain_weight(outputs, inputs, 0.0);
        let weight = self.device.weight(&plain.rows().map(cast_slice).collect::<Vec<_>>(), inputs, None)?;
        self.weights.push(plain);
        Ok(weight)
    }
}
