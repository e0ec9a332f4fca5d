"""The controller's objective: each row's thought, token by token, after the prompt that the engine would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from PIL import Image

from ..files import read_json
from ..pictures import to_floats, to_picture
from . import InputError
from .framing import Framing
from .loop import Measures, Task
from .model_folder import Export, Manifest
from .options import Controller
from .prompts import HOLE, Inputs, Prompter
from .redraw import PrepareRedraws, Redraw, Redrawer
from .rows import Role, Row, numbered_lines
from .run import Run
from .trainable import Trainable
from .wear import Wear

REWORDED_SHARE = 0.5


def user_turn(*texts: str) -> list[dict[str, object]]:
    """A picture follows each text, so that the engine can keep the pages of the text."""
    parts = [part for text in texts for part in ({"type": "text", "text": text}, {"type": "image"})]
    return [{"role": "user", "content": parts}]


class ControllerBatch(NamedTuple):
    inputs: Inputs
    # For each token of a thought: its row, the position that predicts it, and its id.
    rows: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    redraws: list[Redraw]


@dataclass(frozen=True)
class PrepareController:
    framing: Framing
    prompter: Prompter
    stop_token: int
    wordings: Sequence[str]
    # Behind a VAE, wear would need it in every worker. There the controller sees clean pictures.
    wear: Wear | None
    redraws: PrepareRedraws | None
    accumulates: bool

    def __call__(self, rows: Sequence[Row], _dice: Random | None) -> ControllerBatch:
        thoughts = [[*self.prompter.encode_text(row.thought or ""), self.stop_token] for row in rows]
        prompts = [self.prompt(row) for row in rows]
        shown = [each for row in rows for each in row.with_earlier_hops()] if self.accumulates else rows
        whole = [prompt + thought[:-1] for prompt, thought in zip(prompts, thoughts, strict=True)]
        inputs, lengths = self.prompter.inputs(
            whole, [self.framing.controller_view(each) for each in self.workspaces(shown)]
        )
        tokens = [
            (row, length - len(thought) + index, token)
            for row, (length, thought) in enumerate(zip(lengths.tolist(), thoughts, strict=True))
            for index, token in enumerate(thought)
        ]
        places, positions, targets = torch.tensor(tokens).T
        return ControllerBatch(inputs, places, positions, targets, self.redraws(rows) if self.redraws else [])

    def prompt(self, row: Row) -> list[int]:
        is_reworded = self.wordings and torch.rand(()) < REWORDED_SHARE
        wording = self.wordings[torch.randint(len(self.wordings), ())] if is_reworded else None
        lines = self.framing.controller_lines(row, wording)
        texts = lines if self.accumulates else ["".join(lines)]
        turn = user_turn(*[HOLE] * len(texts))
        template = self.prompter.processor.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        return self.prompter.encode(template, *texts)

    def workspaces(self, rows: Sequence[Row]) -> list[Image.Image]:
        if self.wear is None:
            return [self.framing.workspace(row, "before") for row in rows]

        def stack(role: Role) -> torch.Tensor:
            return torch.stack([to_floats(self.framing.workspace(row, role)) for row in rows])

        return [
            to_picture(worn) for worn in self.wear(stack("before"), stack("first") if self.wear.needs_first else None)
        ]


def stop_token(run: Run) -> int:
    folder = run.model.part("controller")
    name = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
    match read_json(folder / name).get("eos_token_id"):
        case int(token) | [int(token), *_]:
            return token
    raise InputError(f"{folder / name} has no eos_token_id")


class ControllerTask(Task):
    options: Controller

    def __init__(self, run: Run, options: Controller) -> None:
        super().__init__()
        self.run, self.options, model = run, options, run.model
        if options.new_tokens and options.is_lora:
            raise InputError("a LoRA cannot learn new tokens: give --weights all")
        if (accumulates := options.mode == "accumulate") and options.drawn:
            raise InputError("--drawn needs one picture in a row, and --mode accumulate has many")
        self.prompter = Prompter(model.part("controller"), model.processor("controller"), options.new_tokens)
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
        self.prepare = PrepareController(
            run.framing, self.prompter, stop_token(run), wordings, wear, redraws, accumulates
        )

    def with_drawings(self, batch: ControllerBatch, drawings: dict[int, Image.Image]) -> ControllerBatch:
        if not drawings:
            return batch
        views = [self.run.framing.controller_view(drawing) for drawing in drawings.values()]
        drawn = self.prompter.processor.image_processor(views, return_tensors="pt")["pixel_values"]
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
            self.prompter.tokenizer.save(str(export.out / "controller" / "tokenizer.json"))
        return self.run.manifest.changed({"reworded_queries": True} if self.options.queries else {})
