"""Compares the engine with diffusers and transformers on a checkpoint: each network, and whole pictures and texts.

Exits 0 if they agree, 1 if not, and 2 on bad input.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import specflow

from ..installed import BAD_INPUT, needs_extra

with needs_extra("train"):
    import torch

    from ..reference import positive
    from ..stock import Runtime, set_up
    from .case import Case
    from .engine_outputs import engine_outputs
    from .stock_outputs import stock_outputs
    from .table import Comparison, compare, render
    from .widened import WidenedRuntime


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m specflow_tools.parity", description=__doc__)
    add = parser.add_argument
    add("model", help="a diffusers pipeline, a language model or a SpecFlow model: a folder, a hub id, nano or qwen")
    add("--image", type=Path, help="the input picture (default: coloured shapes, or a lake for a model of levels)")
    add("--prompt", help="the edit's instruction and the language model's question")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="of the engine and the stock libraries")
    add("--quantization", default="none", help="the engine's, as in `specflow solve`")
    add("--area", type=positive, help="the pixels of a drawn picture, for a faster run (default: the model's)")
    add("--steps", type=positive, default=4, help="Euler steps (default: 4)")
    add("--max-tokens", type=positive, default=32, help="of a reply or a thought (default: 32)")
    add("--max-hops", type=positive, default=3, help="of an episode (default: 3)")
    add("--tolerance", type=float, default=2.0, help="the most error, as a multiple of bf16's own (default: 2)")
    return parser.parse_args(words)


def run(arguments: argparse.Namespace) -> list[Comparison]:
    """One side runs after the other, so that the device holds only one copy of the weights."""
    case = Case(arguments)
    device = "cuda" if case.networks.is_on_gpu and torch.cuda.is_available() else "cpu"
    engine_device = "cuda" if case.networks.is_on_gpu else "cpu"
    print(f"{arguments.model}: the engine on {engine_device}, PyTorch on {device}", *case.notes, sep="\n")
    engine = engine_outputs(case)
    exact, rounded = (
        stock_outputs(case, runtime, engine) for runtime in (WidenedRuntime(device), Runtime(device, torch.bfloat16))
    )
    return compare(engine, exact, rounded, arguments.tolerance)


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(words)
    try:
        with torch.no_grad():
            set_up()
            comparisons = run(arguments)
    except (specflow.Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    print(f"\n{render(comparisons)}")
    return int(not all(comparison.agrees for comparison in comparisons))


if __name__ == "__main__":
    sys.exit(main())
