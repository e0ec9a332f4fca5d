//! `specflow doctor`.

use crate::backend::{Diagnosis, Precision};
use anyhow::Result;
use indicatif::HumanBytes;

use super::{print, print_json};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Check the kernels on the GPU again, and do not trust the cached verdicts
    #[arg(long)]
    recheck: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let diagnosis = Diagnosis::run(arguments.recheck)?;
    if arguments.json {
        return print_json(&diagnosis);
    }
    let Diagnosis { version, device, device_name, free_bytes, driver, nvcc, gpu, .. } = &diagnosis;
    print(format_args!("specflow {version}"))?;
    print(format_args!("device   {device}: {device_name}, {} free", HumanBytes(*free_bytes as u64)))?;
    print(format_args!("GEMMs    {}", if diagnosis.dtype == Precision::Float32 { "float32" } else { "bfloat16" }))?;
    print(format_args!("GPU      {gpu}"))?;
    print(format_args!("driver   {}", driver.as_ref().map_or("none".into(), |version| format!("CUDA {version}"))))?;
    let Some(nvcc) = nvcc else { return print("kernels  CPU only: built without nvcc") };
    print(format_args!("kernels  CPU, and CUDA from nvcc {nvcc} for {}", diagnosis.architectures.join(", ")))?;
    print_kernels(&diagnosis)
}

fn print_kernels(Diagnosis { kernels, variants, checks, tuned, .. }: &Diagnosis) -> Result<()> {
    for kernel in kernels.iter().flat_map(|module| module.left_out) {
        print(format_args!("left out {kernel}: this nvcc compiles it badly"))?;
    }
    let failures: Vec<_> = checks.iter().filter_map(|(kernel, failure)| Some((kernel, failure.as_ref()?))).collect();
    if !checks.is_empty() {
        print(format_args!(
            "checks   {} of {} kernels passed on this GPU",
            checks.len() - failures.len(),
            checks.len()
        ))?;
        print(format_args!("tuned    {tuned} shapes"))?;
    }
    for (kernel, reason) in failures {
        print(format_args!("failed   {kernel}: {reason}"))?;
    }
    print("\nVariants for --kernel OP=NAME, best first:")?;
    variants
        .iter()
        .try_for_each(|family| print(format_args!("{:<18} {} ({})", family.op, family.variants.join(" "), family.when)))
}
