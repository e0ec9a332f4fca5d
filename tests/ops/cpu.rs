//! What the CPU backend promises beyond accuracy: repeatable bits, ops in order, and errors for bad tables.

use anyhow::Result;
use specflow::backend::ops::{Activation, Direction, Heads, NormKind, Op, Pairing};
use specflow::backend::{DType, Device, Tensor};

use specflow::backend::cases::attention::{AttentionCase, PagedCase};
use specflow::backend::cases::compare::Frames;
use specflow::backend::cases::linear::{Epilogue, LinearCase};
use specflow::backend::cases::rope::{RotateCase, RotationsCase, Stored};
use specflow::backend::cases::rowwise::{GatherCase, NormCase};
use specflow::backend::cases::spectral::{SpectralCase, SpectralOp, Workspace};
use specflow::backend::cases::stage::{Purpose, Stage};
use specflow::backend::cases::{Case, Vectors};

const HEADS: Heads = Heads { query: 4, kv: 2, size: 32 };

fn with_threads<T: Send>(threads: usize, body: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(body)
}

fn norm_case() -> NormCase {
    NormCase { kind: NormKind::Layer, shape: [3000, 128], scale: Vectors::Indexed, shift: None, mean: 1.0, silu: false }
}

/// One case of each op that reads a table, large enough to be shared between threads.
fn threaded_cases() -> Vec<Box<dyn Case + Sync>> {
    let workspaces = vec![Workspace { blocks: [10, 12], padding: [1, 2], null_branch: true, rescale: true }; 3];
    let spectral = |op| Box::new(SpectralCase { op, block: 8, side: 5, channels: 16, workspaces: workspaces.clone() });
    let append = Some(Stored::EveryRow);
    vec![
        Box::new(LinearCase { rows: vec![300, 16], outputs: 200, inputs: 1100, epilogue: Epilogue::gated_residual() }),
        Box::new(AttentionCase { heads: 2, size: 72, sequences: vec![[8, 700], [5, 90]], score_deviation: 1.0 }),
        Box::new(PagedCase { heads: HEADS, sequences: vec![[200, 900], [1, 50]], score_deviation: 1.0 }),
        Box::new(RotateCase { rows: 2000, heads: HEADS, pairing: Pairing::Halves, norm: None, append }),
        Box::new(RotationsCase { rows: 2000, pairs: 16, positions: 0..99 }),
        Box::new(norm_case()),
        Box::new(GatherCase {
            shape: [900, 256],
            source_rows: 9,
            bf16_source: true,
            taps: 4,
            weighted: true,
            accumulate: true,
        }),
        spectral(SpectralOp::Dct(Direction::Forward)),
        spectral(SpectralOp::Dct(Direction::Inverse)),
        spectral(SpectralOp::BandToTokens),
        spectral(SpectralOp::EulerStep),
    ]
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for case in threaded_cases() {
        let bits = |threads| with_threads(threads, || Frames::from_cpu_backend(case.as_ref()).unwrap().bits());
        let alone = bits(1);
        assert!(bits(3) == alone && bits(16) == alone, "{case:?}");
    }
}

#[test]
fn a_linear_row_does_not_depend_on_its_batch() -> Result<()> {
    let case = LinearCase { rows: vec![101], outputs: 77, inputs: 1100, epilogue: Epilogue::biased(Activation::Silu) };
    let together = Frames::from_cpu_backend(&case)?;
    let row_by_row = Frames::after(&case, |stage, op| {
        let Op::Linear(linear) = op else { unreachable!() };
        let single = |row| {
            let mut single = linear.clone();
            let gemm = &mut single.gemms[0];
            gemm.input = gemm.input.slice_rows(row..row + 1);
            gemm.output = gemm.output.slice_rows(row..row + 1);
            Op::Linear(single)
        };
        stage.device.compile((0..case.rows[0]).map(single).collect())?.run()
    })?;
    assert!(together.bits() == row_by_row.bits());
    Ok(())
}

#[test]
fn decoding_repeats_the_bits_of_prefill() -> Result<()> {
    let case = PagedCase { heads: HEADS, sequences: vec![[90, 130]], score_deviation: 1.0 };
    let decoded = Frames::after(&case, |stage, op| {
        let Op::PagedAttention(mut paged) = op else { unreachable!() };
        let [start, len, context] = stage.device.read::<[i32; 3]>(&paged.sequences)?[0];
        paged.most_queries = 1;
        (0..len).try_for_each(|token| {
            stage.device.write(&paged.sequences, &[start + token, 1, context - len + token + 1])?;
            stage.device.compile(vec![Op::PagedAttention(paged.clone())])?.run()
        })
    })?;
    assert!(Frames::from_cpu_backend(&case)?.bits() == decoded.bits());
    Ok(())
}

/// Forty linears, each reading all that the one before wrote.
fn chain_result() -> Result<Vec<f32>> {
    let mut stage = Stage::new(&Device::cpu(), Purpose::Checking);
    let case = LinearCase { rows: vec![50], outputs: 256, inputs: 256, epilogue: Epilogue::default() };
    let Op::Linear(mut linear) = case.build(&mut stage)? else { unreachable!() };
    let link = |_| {
        let op = Op::Linear(linear.clone());
        let gemm = &mut linear.gemms[0];
        std::mem::swap(&mut gemm.input, &mut gemm.output);
        op
    };
    stage.device.compile((0..40).map(link).collect())?.run()?;
    stage.device.read_floats(&linear.gemms[0].input)
}

#[test]
fn each_op_of_a_program_waits_for_the_one_before() {
    let alone = with_threads(1, chain_result).unwrap();
    assert!([2, 5, 16].into_iter().all(|threads| with_threads(threads, chain_result).unwrap() == alone));
}

#[test]
fn norm_works_in_place() -> Result<()> {
    let mut stage = Stage::new(&Device::cpu(), Purpose::Checking);
    let Op::Norm(apart) = norm_case().build(&mut stage)? else { unreachable!() };
    let mut in_place = apart.clone();
    in_place.output = apart.input.clone();
    stage.device.compile(vec![Op::Norm(apart.clone()), Op::Norm(in_place)])?.run()?;
    assert!(stage.device.read_floats(&apart.input)? == stage.device.read_floats(&apart.output)?);
    Ok(())
}

fn index_tables(op: &Op) -> Vec<Tensor> {
    match op.clone() {
        Op::Linear(op) => op.gemms.into_iter().filter_map(|gemm| gemm.gate?.index).collect(),
        Op::Norm(op) => op.scale.index.into_iter().collect(),
        Op::Gather(op) => vec![op.indices],
        Op::Rotations(op) => vec![op.axes],
        Op::Rotate(op) => op.append.into_iter().map(|append| append.slots).collect(),
        Op::Attention(op) => vec![op.sequences],
        Op::PagedAttention(op) => vec![op.sequences, op.block_tables],
        Op::Fused(pair) => pair.parts().iter().flat_map(index_tables).collect(),
        Op::TopK(op) => vec![op.jobs],
        Op::Argmax(_) | Op::Difference(_) | Op::Levels(_) | Op::Quantise(_) => vec![],
        Op::BlockDct(op) => vec![op.jobs],
        Op::BandToTokens(op) => vec![op.jobs],
        Op::EulerStep(op) => vec![op.jobs],
    }
}

#[test]
fn an_index_past_the_end_is_an_error() -> Result<()> {
    let device = Device::cpu();
    for case in threaded_cases() {
        let op = case.build(&mut Stage::new(&device, Purpose::Checking))?;
        let program = device.compile(vec![op.clone()])?;
        for table in index_tables(&op) {
            let entry = table.slice_rows(0..1).column(0);
            let valid = device.read::<i32>(&entry)?;
            device.write(&entry, &[i32::MAX])?;
            let error = program.run().expect_err(&format!("{case:?}"));
            assert!(error.to_string().starts_with("a table names"), "{case:?}: {error}");
            device.write(&entry, &valid)?;
            program.run()?;
        }
    }
    Ok(())
}

#[test]
fn an_impossible_allocation_is_an_error() -> Result<()> {
    let device = Device::cpu();
    assert!(device.free_bytes()? > 0);
    assert!(device.zeros(DType::F32, 1 << 30, 1 << 30).is_err());
    Ok(())
}

/// Guards the comparison itself, which every other test relies on.
#[test]
fn one_wrong_element_fails_a_comparison() -> Result<()> {
    type Change = fn(f32) -> f32;
    let case = norm_case();
    let expected_after = |change: Change, [row, col]: [usize; 2]| {
        Frames::after(&case, |stage, op| {
            stage.device.compile(vec![op])?.run()?;
            let (frame, [top, left]) = (&stage.outputs[0].frame, stage.outputs[0].origin);
            let element = frame.slice_rows(top + row..top + row + 1).column(left + col);
            stage.device.write(&element, &[change(stage.device.read(&element)?[0])])
        })
    };
    let changes: [(Change, _); 3] = [(|x| x + 1e-4, [7, 9]), (|_| f32::NAN, [0, 0]), (|_| 0.0, [5, 128])];
    for (change, [row, col]) in changes {
        let outcome = crate::check(&Device::cpu(), &case, &expected_after(change, [row, col])?);
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(": 1 of ") && message.contains(&format!("row {row}, column {col},")), "{message}");
    }
    Ok(())
}
