"""The block DCT, and the band that each step of a hop works in."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch

# How far the bands are open, from how far the hop has come.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: 1 - math.cos(math.pi / 2 * progress),
    "linear": lambda progress: progress,
    "fixed": lambda _progress: 0.0,
}


@cache
def basis(side: int, device: torch.device) -> torch.Tensor:
    """The orthonormal DCT-II as [frequency, position]."""
    index = torch.arange(side, dtype=torch.float64)
    cosines = torch.cos(math.pi / side * index[:, None] * (index + 0.5))
    return torch.nn.functional.normalize(cosines, dim=1).to(device, torch.float32)


def dct(picture: torch.Tensor, side: int) -> torch.Tensor:
    """[..., H, W] to [..., block row, block column, u, v]."""
    matrix = basis(side, picture.device)
    return matrix @ picture.unfold(-2, side, side).unfold(-2, side, side) @ matrix.T


def idct(coefficients: torch.Tensor) -> torch.Tensor:
    matrix = basis(coefficients.shape[-1], coefficients.device)
    return (matrix.T @ coefficients @ matrix).transpose(-3, -2).flatten(-2).flatten(-3, -2)


def pad(picture: torch.Tensor, block: int, bands: Sequence[int]) -> torch.Tensor:
    """Repeats the last row and column until the picture is whole blocks and every band is whole tokens."""
    multiple = block * (2 if any(side % 2 for side in bands) else 1)
    height, width = picture.shape[-2:]
    return torch.nn.functional.pad(picture, (0, -width % multiple, 0, -height % multiple), mode="replicate")


def active_sides(schedule: str, bands: Sequence[int], steps: int, detail: str) -> list[int]:
    top = len(bands) - 1
    highest = {"low": 0, "mid": top // 2}.get(detail, top)
    openings = (SCHEDULES[schedule](step / (steps - 1) if steps > 1 else 1.0) for step in range(steps))
    # The nudge keeps a product that is whole on paper from rounding down.
    return [bands[min(highest, int(len(bands) * opening + 1e-9))] for opening in openings]
