"""Rows to the flow's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from PIL import Image

from ..pictures import to_floats
from .framing import Framing
from .options import Flow
from .prompts import HOLE, Inputs, Prompter
from .rows import Role, Row

PICTURES_FIELD = "{pictures}"


class Texts(NamedTuple):
    inputs: Inputs
    lengths: torch.Tensor
    # For each row, its prompt. Rows with the same text and no picture share one.
    prompts: torch.Tensor


class FlowBatch(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    first: torch.Tensor | None
    # The rows' conditions, and then perhaps their null texts.
    texts: Texts
    is_detour: torch.Tensor
    schedule: str
    steps: int
    detail: str


@dataclass(frozen=True)
class PrepareFlow:
    framing: Framing
    prompter: Prompter
    options: Flow
    needs_first: bool
    is_rollout: bool

    def __call__(self, rows: Sequence[Row], dice: Random | None) -> FlowBatch:
        manifest, options = self.framing.manifest, self.options
        before = [self.framing.workspace(row, "before") for row in rows]
        texts, null = [self.framing.condition(row) for row in rows], manifest.negative_prompt
        if dice is None or self.is_rollout:
            encoded = self.texts(texts + [null] * len(rows), before * 2)
        else:
            encoded = self.texts(
                [null if torch.rand(()) < options.condition_dropout else text for text in texts], before
            )

        def stack(role: Role) -> torch.Tensor:
            pictures = before if role == "before" else [self.framing.workspace(row, role) for row in rows]
            return torch.stack([to_floats(picture) for picture in pictures])

        return FlowBatch(
            stack("before"),
            stack("after"),
            stack("first") if self.needs_first else None,
            encoded,
            torch.tensor([row.is_detour for row in rows]),
            dice.choice(options.schedule or manifest.schedules) if dice else manifest.schedule,
            dice.choice(options.flow_steps or [manifest.steps]) if dice else manifest.steps,
            dice.choice(options.detail) if dice else options.detail[0],
        )

    def texts(self, texts: Sequence[str], workspaces: Sequence[Image.Image]) -> Texts:
        manifest = self.framing.manifest
        template, picture = manifest.condition_template.replace("{guide}", HOLE), manifest.picture_template
        if PICTURES_FIELD in template:
            views, prompts = [self.framing.encoder_view(workspace) for workspace in workspaces], list(range(len(texts)))
            picture = picture if manifest.picture_labels else picture[max(0, picture.find("<|")) :]
            template = template.replace(PICTURES_FIELD, picture.replace("{number}", "1"))
        else:
            places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
            views, prompts, texts = [], [places[text] for text in texts], list(places)
        ids = [self.prompter.encode(template, text) for text in texts]
        return Texts(*self.prompter.inputs(ids, views), torch.tensor(prompts))
