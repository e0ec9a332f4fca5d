"""Rows to the flow's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from PIL import Image

from ..pictures import to_floats
from .options import Flow
from .preprocessor import Inputs, Preprocessor, Prompt
from .rows import Role, Row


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
    preprocessor: Preprocessor
    options: Flow
    needs_first: bool
    is_rollout: bool

    def __call__(self, rows: Sequence[Row], dice: Random | None) -> FlowBatch:
        manifest, options = self.preprocessor.manifest, self.options
        before = [self.preprocessor.workspace(row, "before") for row in rows]
        texts, null = [self.preprocessor.condition(row) for row in rows], manifest.negative_prompt
        if dice is None or self.is_rollout:
            encoded = self.texts(texts + [null] * len(rows), before * 2)
        else:
            encoded = self.texts(
                [null if torch.rand(()) < options.condition_dropout else text for text in texts], before
            )

        def stack(role: Role) -> torch.Tensor:
            pictures = before if role == "before" else [self.preprocessor.workspace(row, role) for row in rows]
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
        places: dict[str, int] = {}
        prompts, indices = list[Prompt](), []
        for text, workspace in zip(texts, workspaces, strict=True):
            if text in places:
                indices.append(places[text])
                continue
            indices.append(len(prompts))
            prompts.append(self.preprocessor.condition_prompt(text, workspace))
            if not prompts[-1].pictures:
                places[text] = indices[-1]
        return Texts(*self.preprocessor.collate(prompts), torch.tensor(indices))
