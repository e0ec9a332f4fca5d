//! Shapes for each of a GPU's three kernels: streamed weights, mma tiles, and wgmma from 256 inputs and outputs up.

use specflow::backend::ops::{Activation, GATED_GROUP, Resample, Window};

use specflow::backend::cases::Vectors;
use specflow::backend::cases::linear::{ConvolutionCase, Epilogue, LinearCase};

on_every_device!(cases: few_rows, small_widths, large, wgmma_tiles, two_gemms, convolution);

/// The rows of each GEMM, the outputs and the inputs.
type Shape = (&'static [usize], usize, usize);

fn epilogues() -> Vec<Epilogue> {
    let plain = Epilogue::default();
    vec![
        plain,
        Epilogue::gated_residual(),
        Epilogue::biased(Activation::GeluTanh),
        Epilogue { activation: Activation::SwiGlu, ..plain },
        Epilogue::biased(Activation::None),
        Epilogue { accumulate: true, ..plain },
        Epilogue { f32_output: true, bias: true, ..plain },
        Epilogue { scale: true, ..Epilogue::biased(Activation::GeluErf) },
        Epilogue { gate: Some(Vectors::One), ..Epilogue::biased(Activation::Silu) },
        Epilogue { scale: true, activation: Activation::SwiGlu, ..Epilogue::gated_residual() },
        Epilogue { scale: true, gate: Some(Vectors::One), accumulate: true, f32_output: true, ..plain },
    ]
}

fn case(&(rows, outputs, inputs): &Shape, epilogue: Epilogue) -> LinearCase {
    let group = if epilogue.activation == Activation::SwiGlu { 2 * GATED_GROUP } else { 1 };
    LinearCase { rows: rows.to_vec(), outputs: outputs.next_multiple_of(group), inputs, epilogue }
}

fn with_every_epilogue(shapes: &[Shape]) -> Vec<LinearCase> {
    shapes.iter().flat_map(|shape| epilogues().into_iter().map(move |epilogue| case(shape, epilogue))).collect()
}

fn with_one_epilogue_each(shapes: &[Shape]) -> Vec<LinearCase> {
    shapes.iter().zip(epilogues().into_iter().cycle()).map(|(shape, epilogue)| case(shape, epilogue)).collect()
}

pub fn few_rows() -> Vec<LinearCase> {
    let every = with_every_epilogue(&[(&[1], 384, 128), (&[3], 77, 12), (&[16], 264, 588), (&[9], 1001, 1040)]);
    let long = [(&[1][..], 520, 12288), (&[16], 136, 3420), (&[1], 4304, 4096), (&[2], 6144, 264), (&[8], 3, 64)];
    let batches = with_every_epilogue(&[(&[17], 40, 264), (&[70, 3], 136, 128)]);
    let streamed = [every.clone(), with_one_epilogue_each(&long), batches].concat().into_iter();
    streamed
        .map(|case| LinearCase { epilogue: Epilogue { streams_weights: true, ..case.epilogue }, ..case })
        .chain(every)
        .collect()
}

pub fn small_widths() -> Vec<LinearCase> {
    let every = with_every_epilogue(&[(&[17], 128, 12), (&[129], 77, 128), (&[300], 384, 136), (&[70], 12, 588)]);
    let tall =
        [(&[8200][..], 384, 128), (&[8200], 128, 512), (&[8200], 512, 128), (&[65], 200, 3420), (&[8200], 12, 12)];
    [every, with_one_epilogue_each(&tall)].concat()
}

fn large() -> Vec<LinearCase> {
    let every = with_every_epilogue(&[(&[130], 264, 264), (&[777], 520, 588), (&[17], 301, 1040)]);
    let many_tiles = [
        (&[130][..], 4304, 1040),
        (&[4400], 1152, 264),
        (&[2305], 2304, 264),
        (&[777], 4304, 588),
        (&[4400], 264, 1040),
        (&[512], 1152, 588),
        (&[2305], 2304, 256),
        (&[512], 256, 3420),
    ];
    [every, with_one_epilogue_each(&many_tiles)].concat()
}

/// On 132 SMs these get the four tiles that `large` seldom does. The first four epilogues are a kernel each.
fn wgmma_tiles() -> Vec<LinearCase> {
    let shapes: [Shape; 4] = [(&[612], 2128, 264), (&[612], 4240, 264), (&[2404], 784, 264), (&[3684], 784, 264)];
    shapes.iter().flat_map(|shape| epilogues().into_iter().take(4).map(move |epilogue| case(shape, epilogue))).collect()
}

pub fn two_gemms() -> Vec<LinearCase> {
    let every = with_every_epilogue(&[(&[3, 16], 136, 128), (&[129, 16], 128, 136), (&[300, 130], 264, 264)]);
    let uneven =
        [(&[1, 300][..], 384, 128), (&[2305, 777], 1152, 264), (&[512, 7], 2304, 588), (&[16, 512], 264, 1040)];
    [every, with_one_epilogue_each(&uneven)].concat()
}

pub fn convolution() -> Vec<ConvolutionCase> {
    let shapes = [
        ([2, 2], 8, 3),
        ([6, 10], 16, 32),
        ([22, 38], 96, 96),
        ([18, 50], 192, 96),
        ([14, 18], 384, 384),
        ([130, 134], 8, 96),
        ([3, 5], 72, 200),
        ([9, 17], 64, 136),
    ];
    let resamples = [Resample::Same, Resample::Same, Resample::Halve, Resample::Double].into_iter().enumerate();
    let cases = resamples.flat_map(|(index, resample)| {
        shapes.map(|(size, channels, outputs)| ConvolutionCase {
            window: Window { size, resample },
            channels,
            outputs,
            accumulate: index == 1,
        })
    });
    // On 132 SMs, some blocks of either wgmma tile take three turns.
    let window = Window { size: [75, 100], resample: Resample::Double };
    cases.chain([64, 104].map(|outputs| ConvolutionCase { window, channels: 64, outputs, accumulate: true })).collect()
}
