"""Rows to a network's inputs. The engine's own code sizes the pictures and makes the prompts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers import Tokenizer

from specflow import _native
from specflow.pictures import Pixels, as_image, as_pixels

from ..files import Json, read_json
from ..stock import load_image_processor
from . import InputError
from .model_folder import Manifest, ModelFolder
from .rows import Role, Row

Inputs = dict[str, torch.Tensor]


class Prompt(NamedTuple):
    ids: list[int]
    # For each of the first ids, whether it stands for a part of a picture, and so is only a placeholder.
    is_picture: list[bool]
    # At the size that the vision tower takes.
    pictures: list[Pixels]


@dataclass(frozen=True)
class Preprocessor:
    model: ModelFolder
    # That of the model which is being trained.
    manifest: Manifest
    # The language model whose prompts it makes: `controller` or `text_encoder`.
    part: str
    new_tokens: Sequence[str] = ()

    def __getstate__(self) -> Json:
        """A worker that is not forked loads the cached properties again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def native(self) -> _native.Preprocessor:
        written = self.manifest.written | ({} if self.part == "controller" else {"controller": None})
        with TemporaryDirectory() as folder:
            if self.new_tokens:
                self.model.copy_processor(self.part, Path(folder))
                self.save_tokenizer(Path(folder))
                written["controller_processor"] = folder
            return _native.Preprocessor(self.model.path, json.dumps(written))

    @cached_property
    def image_processor(self) -> Any:
        return load_image_processor(self.model.processor(self.part))

    @cached_property
    def picture_token(self) -> int:
        return read_json(self.model.part(self.part) / "config.json")["image_token_id"]

    def save_tokenizer(self, folder: Path) -> None:
        tokenizer = Tokenizer.from_file(str(self.model.processor(self.part) / "tokenizer.json"))
        tokenizer.add_tokens(list(self.new_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))

    def workspace_size(self, row: Row, role: Role) -> tuple[int, int]:
        native = self.native
        with row.file(role) as file:
            return native.workspace_size(_native.picture_size(file), row.task is not None)

    def workspace(self, row: Row, role: Role) -> Image.Image:
        native = self.native
        with row.file(role) as file:
            return as_image(native.workspace(file, row.task is not None))

    def query(self, row: Row, wording: str | None = None) -> str:
        """`wording` is how a user might ask for a level's solution."""
        if row.query is None:
            raise InputError(f"{row.place}: the row needs a query")
        if row.task is None:
            return self.native.question(row.query)
        prompt = wording or (None if row.task in self.manifest.prompts else row.query)
        return self.native.level_query(row.task, prompt, False)

    def controller_prompt(self, row: Row, workspaces: Sequence[Image.Image], wording: str | None = None) -> Prompt:
        """With more than one workspace, it is the prompt of `--mode accumulate`."""
        query = self.query(row, wording)
        return Prompt(*self.native.controller_prompt(query, row.trace, list(map(as_pixels, workspaces))))

    def condition(self, row: Row) -> str:
        if row.guide is None:
            assert row.task
            return self.native.level_query(
                row.task, None if row.task in self.manifest.image_prompts else row.query, True
            )
        if self.manifest.condition == "guide":
            return row.guide
        return self.native.trace_text(self.query(row), [*row.trace, row.thought or f"GUIDE:{row.guide}"])

    def condition_prompt(self, text: str, workspace: Image.Image) -> Prompt:
        return Prompt(*self.native.condition_prompt(text, as_pixels(workspace)))

    def controller_view(self, workspace: Image.Image) -> Pixels:
        _, _, [view] = self.native.controller_prompt("", [], [as_pixels(workspace)])
        return view

    def patches(self, pictures: Sequence[Pixels]) -> Inputs:
        return dict(self.image_processor(list(map(as_image, pictures)), do_resize=False, return_tensors="pt"))

    def collate(self, prompts: Sequence[Prompt]) -> tuple[Inputs, torch.Tensor]:
        """Pads on the right, where causal attention needs no mask. Also returns the lengths."""
        lengths = [len(prompt.ids) for prompt in prompts]

        def padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
            return torch.tensor([[*row, *[0] * (max(lengths) - len(row))] for row in rows])

        inputs = {"input_ids": padded([prompt.ids for prompt in prompts])}
        if pictures := [picture for prompt in prompts for picture in prompt.pictures]:
            inputs["mm_token_type_ids"] = is_picture = padded([prompt.is_picture for prompt in prompts]).int()
            inputs["input_ids"].masked_fill_(is_picture.bool(), self.picture_token)
            inputs |= self.patches(pictures)
        return inputs, torch.tensor(lengths)
