"""Templates, texts and pictures to a language model's inputs. Only a template can give a special token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tokenizers import Tokenizer

from ..files import read_json
from ..stock import load_processor
from . import InputError

# Marks where a template takes its text. It is a private-use character, which no template has of its own.
HOLE = "\ue000"
Inputs = dict[str, torch.Tensor]


class Prompter:
    def __init__(self, network: Path, processor: Path, new_tokens: Sequence[str] = ()) -> None:
        self.processor = load_processor(processor)
        config = read_json(network / "config.json")
        self.picture_token = config.get("image_token_id")
        self.tokenizer = Tokenizer.from_file(str(processor / "tokenizer.json"))
        self.tokenizer.add_tokens(list(new_tokens))
        if self.tokenizer.get_vocab_size() > (rows := config.get("text_config", config)["vocab_size"]):
            raise InputError(f"{network} has room for {rows} tokens, not {self.tokenizer.get_vocab_size()}")
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: number for number, token in added.items() if token.special}
        self.markers = re.compile(f"({'|'.join(map(re.escape, sorted(self.special_ids, key=len, reverse=True)))})")

    def encode_text(self, text: str) -> list[int]:
        # Set here because a tokenizer forgets it on the way to a worker process.
        self.tokenizer.encode_special_tokens = True
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, template: str, *texts: str) -> list[int]:
        """The template has a hole for each text."""
        ids: list[int] = []
        left = iter(texts)
        for piece in self.markers.split(template):
            if piece in self.special_ids:
                ids.append(self.special_ids[piece])
            else:
                ids += self.encode_text(re.sub(HOLE, lambda _: next(left), piece))
        return ids

    def inputs(self, prompts: Sequence[list[int]], pictures: Sequence[Image.Image]) -> tuple[Inputs, torch.Tensor]:
        """Pads on the right, where causal attention needs no mask. Also returns the lengths.

        The prompts have a single token for each of the pictures, in their order.
        """
        inputs: Any = {}
        if pictures:
            if self.picture_token is None:
                raise InputError("the language model has no vision tower, and is to see pictures")
            images = self.processor.image_processor
            inputs = dict(images(list(pictures), return_tensors="pt"))
            counts = iter((inputs["image_grid_thw"].prod(1) // images.merge_size**2).tolist())
            prompts = [
                [token for token in ids for _ in range(next(counts) if token == self.picture_token else 1)]
                for ids in prompts
            ]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in prompts], batch_first=True)
        if pictures:
            inputs["mm_token_type_ids"] = (ids == self.picture_token).int()
        return inputs | {"input_ids": ids}, torch.tensor([len(ids) for ids in prompts])
