"""An auxiliary loss for a controller: each of its picture's tokens predicts whether the hop will redraw its place.

A thought says a few bits about a whole picture. Whether a search can still spread is learnt far sooner from a label
on every cell.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import adaptive_max_pool2d, binary_cross_entropy_with_logits

from ..pictures import to_floats
from .framing import Framing
from .rows import Row

# Of pixels in [-1, 1]. Compression moves them by less.
LEAST_CHANGE = 0.25


def changed_pixels(framing: Framing, rows: Sequence[Row]) -> torch.Tensor:
    """A row without `after` changes nothing."""
    moves = [to_floats(framing.workspace(row, "after")) - to_floats(framing.workspace(row, "before")) for row in rows]
    return torch.stack(moves).abs().amax(1) > LEAST_CHANGE


class ChangeHead(torch.nn.Module):
    """It is left out of the trained model."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.merge_size, self.linear = tower.spatial_merge_size, torch.nn.Linear(tower.config.out_hidden_size, 1)
        torch.nn.init.zeros_(self.linear.weight)
        self.tokens = torch.empty(0)
        tower.merger.register_forward_hook(lambda _module, _inputs, tokens: setattr(self, "tokens", tokens))

    def forward(self, changed: torch.Tensor, patch_grid: torch.Tensor) -> torch.Tensor:
        """The loss on the tokens of the tower's latest pass."""
        _, rows, columns = (patch_grid // self.merge_size).tolist()
        labels = adaptive_max_pool2d(changed.float(), (rows, columns))
        return binary_cross_entropy_with_logits(self.linear(self.tokens.float()).view_as(labels), labels)
