"""The controller's objective: each row's thought, token by token, after the prompt that the engine would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from PIL import Image

from ..pictures import to_floats, to_picture
from . import InputError
from .loop import Measures, Task
from .model_folder import Export, Manifest
from .options import Controller
from .preprocessor import Inputs, Preprocessor, Prompt
from .redraw import PrepareRedraws, Redraw, Redrawer
from .rows import Role, Row, numbered_lines
from .run import Run
from .trainable import Trainable
from .wear import Wear

REWORDED_SHARE = 0.5


class ControllerBatch(NamedTuple):
    inputs: Inputs
    # For each token of a thought: its row, the position that predicts it, and its id.
    rows: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    redraws: list[Redraw]


@dataclass(frozen=True)
class PrepareController:
    preprocessor: Preprocessor
    wordings: Sequence[str]
    # Behind a VAE, wear would need it in every worker. There the controller sees clean pictures.
    wear: Wear | None
    redraws: PrepareRedraws | None
    accumulates: bool

    def __call__(self, rows: Sequence[Row], _dice: Random | None) -> ControllerBatch:
        wordings = [self.wording() for _ in rows]
        shown = [row.with_earlier_hops() if self.accumulates else [row] for row in rows]
        workspaces = iter(self.workspaces([hop for hops in shown for hop in hops]))
        thoughts, prompts = [self.preprocessor.native.thought_ids(row.thought or "") for row in rows], list[Prompt]()
        for row, hops, wording, thought in zip(rows, shown, wordings, thoughts, strict=True):
            prompt = self.preprocessor.controller_prompt(row, [next(workspaces) for _ in hops], wording)
            prompts.append(prompt._replace(ids=prompt.ids + thought[:-1]))
        inputs, lengths = self.preprocessor.collate(prompts)
        tokens = [
            (row, length - len(thought) + index, token)
            for row, (length, thought) in enumerate(zip(lengths.tolist(), thoughts, strict=True))
            for index, token in enumerate(thought)
        ]
        places, positions, targets = torch.tensor(tokens).T
        return ControllerBatch(inputs, places, positions, targets, self.redraws(rows) if self.redraws else [])

    def wording(self) -> str | None:
        is_reworded = self.wordings and torch.rand(()) < REWORDED_SHARE
        return self.wordings[torch.randint(len(self.wordings), ())] if is_reworded else None

    def workspaces(self, rows: Sequence[Row]) -> list[Image.Image]:
        if self.wear is None:
            return [self.preprocessor.workspace(row, "before") for row in rows]

        def stack(role: Role) -> torch.Tensor:
            return torch.stack([to_floats(self.preprocessor.workspace(row, role)) for row in rows])

        return [
            to_picture(worn) for worn in self.wear(stack("before"), stack("first") if self.wear.needs_first else None)
        ]


class ControllerTask(Task):
    options: Controller

    def __init__(self, run: Run, options: Controller) -> None:
        super().__init__()
        self.run, self.options, model = run, options, run.model
        if options.new_tokens and options.is_lora:
            raise InputError("a LoRA cannot learn new tokens: give --weights all")
        if (accumulates := options.mode == "accumulate") and options.drawn:
            raise InputError("--drawn needs one picture in a row, and --mode accumulate has many")
        manifest = run.manifest.changed({"reworded_queries": True} if options.queries else {})
        self.preprocessor = Preprocessor(model, manifest, "controller", options.new_tokens)
        lines = numbered_lines(options.queries.read_bytes(), str(options.queries)) if options.queries else []
        if options.queries and not lines:
            raise InputError(f"{options.queries} has no queries")
        wordings, wear = (
            [line.strip() for _, line in lines],
            None if model.manifest.vae else Wear.of(model.manifest, options),
        )
        self.controller = Trainable(run, "controller", options.weights)
        self.redrawer = Redrawer(run, options) if options.drawn else None
        redraws = self.redrawer.prepare if self.redrawer else None
        self.prepare = PrepareController(self.preprocessor, wordings, wear, redraws, accumulates)

    def with_drawings(self, batch: ControllerBatch, drawings: dict[int, Image.Image]) -> ControllerBatch:
        if not drawings:
            return batch
        views = [self.preprocessor.controller_view(drawing) for drawing in drawings.values()]
        drawn = self.preprocessor.patches(views)["pixel_values"]
        patches = batch.inputs["pixel_values"].unflatten(0, (len(batch.inputs["input_ids"]), -1)).clone()
        patches[list(drawings)] = drawn.unflatten(0, (len(views), -1)).to(patches)
        return batch._replace(inputs=batch.inputs | {"pixel_values": patches.flatten(0, 1)})

    def logits(self, batch: ControllerBatch) -> torch.Tensor:
        """Only the thoughts', since a whole prompt's would take more memory than the network."""
        network = self.controller.network
        with self.run.autocast():
            hidden = network.base_model(**batch.inputs, use_cache=False).last_hidden_state
            return network.lm_head(hidden[batch.rows, batch.positions]).float()

    def forward(self, batch: ControllerBatch) -> Measures:
        drawings = self.redrawer(batch.redraws) if self.redrawer else {}
        logits, count = self.logits(self.with_drawings(batch, drawings)), len(batch.inputs["input_ids"])
        losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
        # Each row counts alike, so that the loss does not depend on how a batch is cut into passes.
        loss = (losses / batch.rows.bincount()[batch.rows]).sum() / count
        mistakes = batch.rows.bincount((logits.argmax(-1) != batch.targets).float())
        measures = {"loss": loss, "right_thoughts": (mistakes == 0).float().mean()}
        if self.redrawer:
            tried = sum(len(redraw.rows) for redraw in batch.redraws)
            measures["right_drawings"] = loss.new_tensor(len(drawings) / count)
            measures["wrong_drawings"] = loss.new_tensor((tried - len(drawings)) / count)
        return measures

    def export(self, export: Export) -> Manifest:
        self.controller.export(export)
        if self.options.new_tokens:
            self.preprocessor.save_tokenizer(export.out / "controller")
        return self.preprocessor.manifest
