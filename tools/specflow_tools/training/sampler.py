"""A hop's Euler steps on a batch of block-DCT coefficients, as the engine takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from ..spectral import active_sides, dct, idct, pad
from ..stock import grid_of, pack, scheduled_sigmas, unpack
from .model_folder import Manifest

# The dense schedule keeps every coefficient, so any block gives the same picture. This one needs the least padding.
DENSE_BLOCK = 2


@dataclass(frozen=True)
class Step:
    side: int
    sigma: float
    next_sigma: float
    # Multiplies the corner after the step.
    gain: float = 1.0


@dataclass(frozen=True)
class Hop:
    block: int
    bands: Sequence[int]
    steps: Sequence[Step]

    @classmethod
    def plan(cls, settings: Manifest, detail: str, scheduler: Any, size: Sequence[int]) -> "Hop":
        """`size` is the latent's."""
        count, shift = settings.steps, settings.shift or 1.0
        sigmas = [
            shift * sigma / (1 + (shift - 1) * sigma) for sigma in (1 - step / count for step in range(count + 1))
        ]
        if settings.schedule == "dense":
            # The stock scheduler divides zero by zero for a single step.
            if scheduler and settings.start == "noise" and settings.shift is None and count > 1:
                sigmas = scheduled_sigmas(scheduler, -(-size[0] // 2) * -(-size[1] // 2), count)
            return cls(DENSE_BLOCK, [DENSE_BLOCK], [Step(DENSE_BLOCK, *pair) for pair in pairwise(sigmas)])
        sides = active_sides(settings.schedule, settings.bands, count, detail)
        steps = [Step(side, *pair) for side, pair in zip(sides, pairwise(sigmas), strict=True)]
        return cls(settings.block, settings.bands, renoised(steps) if settings.start == "noise" else steps)

    def coefficients(self, latent: torch.Tensor) -> torch.Tensor:
        return dct(pad(latent, self.block, self.bands), self.block)

    def by_opening(self, values: Sequence[float]) -> torch.Tensor:
        """For each coefficient of a block, the value of the step that opens it, or zero."""
        table = torch.zeros(self.block, self.block)
        for step, value in reversed(list(zip(self.steps, values, strict=True))):
            table[: step.side, : step.side] = value
        return table

    def starting_noise(self, unit_noise: torch.Tensor) -> torch.Tensor:
        """A band waits untouched until it opens, so it can have that step's noise from the start."""
        deviations = self.by_opening([step.sigma * self.block / step.side for step in self.steps])
        return unit_noise * deviations.to(unit_noise)

    def picture(self, coefficients: torch.Tensor, side: int) -> torch.Tensor:
        """The active corners as the smaller picture that the network sees."""
        return idct(coefficients[..., :side, :side]) * (side / self.block)

    def advance(self, coefficients: torch.Tensor, step: Step, output: torch.Tensor) -> torch.Tensor:
        coefficients, side = coefficients.clone(), step.side
        corner = coefficients[..., :side, :side]
        corner += dct(output, side) * ((step.next_sigma - step.sigma) * self.block / side)
        corner *= step.gain
        return coefficients


def renoised(steps: list[Step]) -> list[Step]:
    """When a noisy picture grows, its noise grows with it. This keeps it a plain mix of signal and noise."""
    for index in range(1, len(steps)):
        growth = steps[index].side / steps[index - 1].side
        gain = 1 / (1 + (growth - 1) * steps[index].sigma)
        rise = growth * gain
        later = [replace(step, sigma=step.sigma * rise, next_sigma=step.next_sigma * rise) for step in steps[index:]]
        steps = [*steps[: index - 1], replace(steps[index - 1], gain=gain), *later]
    return steps


def guided(conditioned: torch.Tensor, null: torch.Tensor, guidance: torch.Tensor, rescale: bool) -> torch.Tensor:
    output = null + guidance.view(-1, 1, 1, 1) * (conditioned - null)
    if not rescale:
        return output
    norms = pack(conditioned).norm(dim=-1, keepdim=True)
    return unpack(torch.nn.functional.normalize(pack(output), dim=-1) * norms, grid_of(output))
