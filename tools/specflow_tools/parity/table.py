"""How far the engine and stock bf16 are from stock f32, and whether the engine is near enough."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..expected import distance
from .case import Outputs, Text

HEADER = ("Output", "Engine", "Stock bf16", "Verdict")


class Comparison(NamedTuple):
    name: str
    engine: str
    bf16: str
    agrees: bool


def compare_tensors(
    name: str, engine: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor, limit: float
) -> Comparison:
    if not engine.shape == exact.shape == rounded.shape:
        return Comparison(name, f"shape {list(engine.shape)}", f"shape {list(rounded.shape)}", False)
    ours, theirs = distance(engine, exact), distance(rounded, exact)
    cells = [f"rms {error['relative_rms']:.1e}, worst {error['max_abs']:.1e}" for error in (ours, theirs)]
    # The worst of many errors varies more by chance than their mean does. NaN fails both tests.
    agrees = ours["relative_rms"] <= limit * theirs["relative_rms"] and ours["max_abs"] <= 2 * limit * theirs["max_abs"]
    return Comparison(name, cells[0], cells[1], agrees)


def shared_tokens(text: Text, exact: Text) -> int:
    matches = [token == wanted for token, wanted in zip(text.tokens, exact.tokens, strict=False)]
    return [*matches, False].index(False)


def describe(text: Text, exact: Text) -> str:
    if (text.tokens, text.text) == (exact.tokens, exact.text):
        return f"all {len(exact.tokens)} tokens equal"
    return f"differs after {shared_tokens(text, exact)} of {len(exact.tokens)} tokens"


def compare_texts(name: str, engine: Text, exact: Text, rounded: Text, tie: float) -> Comparison:
    """A text may part from stock's only where the two tokens' logits are within `tie` of each other."""
    step = shared_tokens(engine, exact)
    if step < min(len(engine.tokens), len(exact.tokens)):
        agrees = bool(exact.logits[step].max() - exact.logits[step, engine.tokens[step]] <= tie)
    else:
        agrees = (engine.tokens, engine.text) == (exact.tokens, exact.text)
    return Comparison(name, describe(engine, exact), describe(rounded, exact), agrees)


def compare(engine: Outputs, exact: Outputs, rounded: Outputs, limit: float) -> list[Comparison]:
    comparisons = [
        compare_tensors(name, tensor, exact.tensors[name], rounded.tensors[name], limit)
        for name, tensor in engine.tensors.items()
    ]
    for name, text in engine.texts.items():
        tie = limit * distance(rounded.tensors["Logits"], exact.tensors["Logits"])["max_abs"]
        comparisons.append(compare_texts(name, text, exact.texts[name], rounded.texts[name], tie))
    return comparisons


def render(comparisons: Sequence[Comparison]) -> str:
    rows = [HEADER, *((*each[:3], "ok" if each.agrees else "DIFFERENT") for each in comparisons)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join(["Errors against the stock libraries in f32:", *lines])
