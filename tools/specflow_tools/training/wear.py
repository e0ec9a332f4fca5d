"""Workspaces as earlier hops leave them. A model that saw only clean ones would drift away from what it knows."""

from dataclasses import dataclass

import torch

from ..spectral import dct, idct, pad
from .model_folder import Manifest
from .options import Supervised

STALE_SHARE = 0.2
MOST_NOISE = 0.15


@dataclass(frozen=True)
class Wear:
    manifest: Manifest
    stale_share: float
    most_noise: float

    @classmethod
    def of(cls, manifest: Manifest, options: Supervised) -> "Wear":
        stale = STALE_SHARE * (manifest.schedules != ["dense"]) if options.stale is None else options.stale
        return cls(
            manifest, stale, MOST_NOISE * (manifest.start == "workspace") if options.wear is None else options.wear
        )

    @property
    def needs_first(self) -> bool:
        return self.stale_share > 0 and self.manifest.start == "workspace"

    def __call__(self, workspace: torch.Tensor, first: torch.Tensor | None) -> torch.Tensor:
        """Bands that a hop never opened keep the episode's `first` picture or, from noise, are zero."""
        rows, _, height, width = workspace.shape
        block, bands, device = self.manifest.block, self.manifest.bands, workspace.device
        if self.stale_share and len(bands) > 1:
            fresh = dct(pad(workspace, block, bands), block)
            stale = torch.zeros_like(fresh) if first is None else dct(pad(first, block, bands), block)
            # Mostly the lowest band, which is all that `fixed` and `DETAIL: low` open.
            lower = torch.tensor(bands)[(torch.rand(rows) ** 2 * (len(bands) - 1)).long()]
            sides = torch.where(torch.rand(rows) < self.stale_share, lower, block).to(device)
            frequencies = torch.arange(block, device=device)
            is_fresh = torch.maximum(frequencies[:, None], frequencies) < sides.view(-1, 1, 1, 1, 1, 1)
            workspace = idct(torch.where(is_fresh, fresh, stale))[..., :height, :width]
        deviation = self.most_noise * torch.rand(rows, 1, 1, 1, device=device) ** 2
        return workspace + deviation * torch.randn_like(workspace)
