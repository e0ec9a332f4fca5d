"""A controller's pictures as the model's own flow draws them, from the previous hop's picture and guide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from specflow import Thought

from ..pictures import to_picture
from ..spectral import idct
from . import InputError
from .flow import FlowTask
from .flow_batch import FlowBatch, PrepareFlow
from .options import Controller, Flow
from .rows import Row
from .run import Run

# A block's root mean square error from which it shows something else. An arrow is about 0.5 from bare floor.
WRONG_BLOCK = 0.2


class Redraw(NamedTuple):
    # The places of the hops' rows in the controller's batch.
    rows: list[int]
    hops: FlowBatch


@dataclass(frozen=True)
class PrepareRedraws:
    prepare: PrepareFlow
    share: float

    def __call__(self, rows: Sequence[Row]) -> list[Redraw]:
        by_detail = defaultdict(list)
        for place, row in enumerate(rows):
            if row.previous and row.trace and torch.rand(()) < self.share:
                by_detail[Thought(row.trace[-1]).detail].append(place)
        return [
            Redraw(places, self.previous_hops([rows[place] for place in places], detail))
            for detail, places in by_detail.items()
        ]

    def previous_hops(self, rows: Sequence[Row], detail: str) -> FlowBatch:
        """With any schedule and number of steps that the flow was trained for."""
        manifest = self.prepare.preprocessor.manifest
        least, most = manifest.trained.get("steps", [manifest.steps] * 2)
        return self.prepare([previous_hop(row) for row in rows], None)._replace(
            schedule=manifest.schedules[torch.randint(len(manifest.schedules), ())],
            steps=int(torch.randint(least, most + 1, ())),
            detail=detail,
        )


def previous_hop(row: Row) -> Row:
    *trace, thought = row.trace
    guide = Thought(thought).guide
    return row.model_copy(
        update={"before": row.previous, "after": row.before, "guide": guide, "thought": thought, "trace": trace}
    )


class Redrawer(torch.nn.Module):
    def __init__(self, run: Run, options: Controller) -> None:
        super().__init__()
        if run.model.manifest.vae:
            raise InputError("--drawn needs a flow that works on pixels, and this model has a VAE")
        flow = Flow(model=options.model, out=options.out, stale=options.stale, wear=options.wear)
        self.flow = FlowTask(run, flow, is_frozen=True)
        self.prepare = PrepareRedraws(self.flow.prepare, options.drawn)

    def forward(self, redraws: Sequence[Redraw]) -> dict[int, Image.Image]:
        """The pictures by their rows. A wrong one is left out, since the row's thought would not follow from it."""
        return {row: picture for redraw in redraws for row, picture in self.draw(redraw).items()}

    @torch.no_grad()
    def draw(self, redraw: Redraw) -> dict[int, Image.Image]:
        scene = self.flow.scene(redraw.hops, self.flow.wear)
        hop, (height, width) = scene.hop, redraw.hops.before.shape[-2:]
        drawn, side = self.flow.draw(scene, torch.randn_like(scene.before)), hop.steps[-1].side
        errors = avg_pool2d(hop.picture(drawn - scene.after, side).square().mean(1), side).amax((1, 2)).sqrt()
        pictures = zip(redraw.rows, idct(drawn)[..., :height, :width], errors, strict=True)
        return {row: to_picture(picture) for row, picture, error in pictures if error < WRONG_BLOCK}
