"""What is checked and measured, the most important first."""

import importlib.util
import json
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..files import FIXTURES, REPOSITORY, Json, read_json, write_json
from .package import SUITES
from .runner import Step

ADAPTER_SHARE = 0.95
QUANTIZATIONS = {"bf16": [], "fp8": ["--quantization=fp8"], "fp8-attention": ["--quantization=fp8-attention"]}
# Kernels that are no default, each with the target and the quantizations that it could make faster.
VARIANTS = {
    "gemv=stream_8_lines norm_gemv=stream_8_lines": ("decode", "bf16", "fp8"),
    "gemv=stream_8_sweep norm_gemv=stream_8_sweep": ("decode", "bf16", "fp8"),
    "gemv=stream_8_next norm_gemv=stream_8_next": ("decode", "bf16", "fp8"),
    "norm_gemv=squares": ("decode", "fp8"),
    "decode_attention=wide_merge": ("decode", "bf16"),
    # If this one changes nothing, the carve-out does not survive graph capture.
    "decode_attention=no_carveout": ("decode", "bf16"),
    "qkv_fp8=wgmma_192x2_prefetch": ("flow", "fp8"),
    "qkv_fp8=row_scale gemm_fp8=row_scale_128x2": ("flow", "fp8"),
    "qkv_fp8=row_scale gemm_fp8=row_scale_256x2": ("flow", "fp8"),
}


def lacks_program(name: str) -> str | None:
    return None if shutil.which(name) else f"{name} is not on PATH"


def lacks_pytorch() -> str | None:
    missing = [name for name in ("torch", "diffusers", "transformers") if not importlib.util.find_spec(name)]
    return f"Python has no {', '.join(missing)}" if missing else None


def no_test_ran(output: str) -> str | None:
    return None if re.search(r"test result: ok\. [1-9]", output) else "no test ran"


def failed_kernels(output: str) -> str | None:
    diagnosis = json.loads(output)
    if diagnosis["device"] != "cuda":
        return str(diagnosis["gpu"])
    return ", ".join(kernel for kernel, failure in diagnosis["checks"].items() if failure) or None


def unsolved_levels(output: str) -> str | None:
    summary = json.loads(output)
    return None if summary["solved"] == summary["count"] else f"{summary['solved']} of {summary['count']} solved"


def self_check(folder: Path) -> Step:
    return Step("self-check", 300, [folder / "specflow", "doctor", "--recheck", "--json"], failed_kernels)


@dataclass(frozen=True)
class Steps:
    # It has the binaries, and takes whatever the steps write.
    folder: Path
    diagnosis: Json
    # Sizes that the emulator can run.
    is_toy: bool

    @property
    def is_hopper(self) -> bool:
        return "Hopper" in self.diagnosis["gpu"]

    def specflow(self, *arguments: str | Path) -> list[str | Path]:
        return [self.folder / "specflow", *arguments, "--device=cuda"]

    def python(self, module: str, *arguments: str | Path) -> list[str | Path]:
        return [sys.executable, "-m", f"specflow_tools.{module}", *arguments]

    def tests(self, suite: str, *filters: str) -> list[str | Path]:
        skipped = [] if self.is_hopper else ["--skip", "cuda_fp8"]
        return [self.folder / suite, "--ignored", "--test-threads=1", *skipped, *filters]

    def measure(self, command: str, target: str, quantization: str, *flags: str) -> list[str | Path]:
        toy = ["--width=16", "--text-tokens=16", "--new-tokens=2", "--steps=1", "--runs=1"]
        sizes = toy if self.is_toy else ["--shape=paper", "--runs=3"]
        return self.specflow(command, target, "--json", *sizes, *QUANTIZATIONS[quantization], *flags)

    def model(self, pipeline: Path, controller: Path) -> Path:
        """Writes a model with the paper's settings and these weights."""
        manifest = read_json(REPOSITORY / "models" / "paper" / "specflow.json")
        manifest |= {part: str(pipeline / part) for part in ("transformer", "text_encoder", "processor", "vae")}
        manifest |= {"controller": str(controller), "controller_processor": None, "random_weights": False}
        write_json(self.folder / f"{pipeline.name}-model" / "specflow.json", manifest)
        return self.folder / f"{pipeline.name}-model"

    def cannot_quantise(self, quantization: str) -> str | None:
        if self.is_toy and quantization == "fp8-attention":
            return "nano's heads are too small"
        return None if self.is_hopper or quantization == "bf16" else "FP8 needs Hopper"

    def bench(self, target: str, quantization: str, *flags: str) -> Step:
        name, command = " ".join([target, *flags, quantization]), self.measure("bench", target, quantization, *flags)
        return Step(name, 60, command, obstacle=self.cannot_quantise(quantization))

    def peers(self, limit_seconds: int, *flags: str) -> Step:
        toy_model = self.model(FIXTURES / "edit", FIXTURES / "qwen3-vl")
        toy = ["--device=cpu", f"--model={toy_model}", "--width=32", "--targets=vae"]
        command = self.python("peers", "--binary", self.folder / "specflow", "--runs=3", *flags, *toy * self.is_toy)
        return Step(" ".join(["peers", *flags]), limit_seconds, command, obstacle=lacks_pytorch())

    def short(self, levels: Sequence[Path]) -> Iterator[Step]:
        toy_filters = {"ops": "gather::cuda", "engine": "34_gb", "parity": "transformer_2509::cuda"}
        for suite in SUITES:
            filters = [toy_filters[suite]] if self.is_toy else ["cuda", "portable"]
            yield Step(f"{suite} tests", 120, self.tests(suite, *filters), no_test_ran)
        # This one test launches every kernel.
        sanitised = ["compute-sanitizer", "--error-exitcode=1", *self.tests("ops", "cuda_variants")]
        yield Step("memcheck", 90, sanitised, no_test_ran, obstacle=lacks_program("compute-sanitizer"))
        generated = ["--task=lake", "--size=3", "--count=1"] if self.is_toy else ["--task=lake", "--size=8"]
        yield Step("generated levels", 30, self.specflow("eval", "--json", *generated), unsolved_levels)
        for folder in levels:
            yield Step(f"levels in {folder.name}", 30, self.specflow("eval", "--json", folder), unsolved_levels)
        # Winners go to a cache of their own, so that the other steps time the defaults.
        tuned = {"SPECFLOW_CACHE_DIR": str(self.folder / "tuned")}
        for quantization in ("bf16", "fp8"):
            options: Json = {"environment": tuned, "obstacle": self.cannot_quantise(quantization)}
            yield Step(f"tune {quantization}", 60, self.measure("tune", "hop", quantization), **options)
            yield Step(f"hop tuned {quantization}", 60, self.measure("bench", "hop", quantization), **options)
        for target in ("hop", "edit"):
            yield from (self.bench(target, quantization) for quantization in QUANTIZATIONS)
        yield self.peers(180, "--no-tuned")

    def long(self) -> Iterator[Step]:
        stack, blocks, tiny = self.folder / "stack", self.folder / "blocks", ["--tiny"] * self.is_toy
        pytorch = lacks_pytorch()
        for quantization in ("bf16", "fp8"):
            yield self.bench("hop", quantization, "--batch=2" if self.is_toy else "--batch=16")
        yield self.batch()
        yield Step("write blocks", 600, self.python("paper_shapes", "blocks", blocks, *tiny), obstacle=pytorch)
        parts = [f"{test}::cuda" for test in ("with_one_picture", "transformer_2509", "parts::vae")]
        fixtures = {"SPECFLOW_FIXTURES": str(blocks)}
        yield Step("full-width blocks", 300, self.tests("parity", *parts), no_test_ran, fixtures, pytorch)
        yield Step("write stack", 900, self.python("paper_shapes", "stack", stack, *tiny), obstacle=pytorch)
        model = self.model(stack, stack / "controller")
        load = self.specflow("bench", "load", "--json", "--runs=1", "--model", model, *["--width=32"] * self.is_toy)
        yield Step("load bf16", 600, load, obstacle=pytorch)
        yield self.peers(1200)
        adapters = [f"--binary={self.folder}/specflow", f"--pipeline={stack}", f"--folder={self.folder}/adapters"]
        toy = ["--rows=4", "--no-resize", "--max-model-len=512"] * self.is_toy
        command = self.python("gpu_check.adapters", *adapters, "--device=cuda", *toy)
        yield Step("three adapters", 1500, command, self.lost_throughput, obstacle=pytorch)

    def lost_throughput(self, output: str) -> str | None:
        share = json.loads(output)["share"]
        return None if self.is_toy or share >= ADAPTER_SHARE else f"{share:.0%} of one adapter's throughput"

    def against_default(self, kernels: str, target: str, quantization: str, *flags: str) -> Step:
        default = self.measure("bench", target, quantization, *flags)
        chosen = [f"--kernel={kernel}" for kernel in kernels.split()]
        command = [*default, *chosen, "--rounds=6", "--against", shlex.join(map(str, default))]
        name = " ".join([target, *flags, kernels, quantization])
        return Step(name, 300, command, obstacle=self.cannot_quantise(quantization))

    def variants(self) -> Iterator[Step]:
        for kernels, (target, *quantizations) in VARIANTS.items():
            yield from (self.against_default(kernels, target, quantization) for quantization in quantizations)
        batch = "--batch=2" if self.is_toy else "--batch=16"
        yield self.against_default("decode_attention=carveout", "decode", "bf16", batch)
        # The retiled spectral kernels are too short to show in a hop, but `tune` times each op alone.
        tuned = {"SPECFLOW_CACHE_DIR": str(self.folder / "tuned")}
        for block, bands in (("8", "2,4,8"), ("16", "16")):
            command = self.measure("tune", "flow", "bf16", batch, f"--block={block}", f"--bands={bands}")
            yield Step(f"retiled spectral kernels, block {block}", 300, command, environment=tuned)

    def batch(self) -> Step:
        rows, level = self.folder / "rows.jsonl", (REPOSITORY / "tests" / "golden" / "maze8.txt").read_text()
        count, level = (2, "SG") if self.is_toy else (4000, level)
        rows.write_text("".join(json.dumps({"custom_id": row, "level": level}) + "\n" for row in range(count)))
        command = self.specflow("batch", "-i", rows, "-o", self.folder / "results.jsonl", "--max-num-seqs=128")
        return Step(f"batch of {count} levels", 120, command, samples_utilisation=not lacks_program("nvidia-smi"))
