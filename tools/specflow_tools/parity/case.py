"""The model, the settings and the inputs that both sides get, and the form of what they give back."""

import argparse
import json
from base64 import b64decode
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image

from specflow import Error, _native
from specflow.pictures import as_image

from ..episode import NOT_IMPLEMENTED
from ..files import MODELS, Json, read_json
from ..pictures import shapes_picture
from ..stock import resize_to_area

INSTRUCTION = "Paint the circles red, and say how many there are."
PICTURE_SIZE = (320, 224)
# A picture's sides are cut to multiples of this, so that a latent has whole tokens.
TOKEN_PIXELS = 16


@dataclass(frozen=True)
class Text:
    text: str
    # Each with the closing token.
    tokens: list[int]
    logits: torch.Tensor


@dataclass
class Outputs:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    texts: dict[str, Text] = field(default_factory=dict)


def plain_settings(manifest: Json) -> Json:
    """Takes the place of those that the stock libraries cannot run."""
    plain = {name: value for name, value in NOT_IMPLEMENTED.items() if name not in ("loras", "controller_loras")}
    plain |= {"schedule": "dense"} if manifest["start"] == "noise" else {}
    return {name: value for name, value in plain.items() if manifest.get(name) != value}


class Case:
    def __init__(self, arguments: argparse.Namespace) -> None:
        flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "device", "quantization")]
        self.networks = _native.Networks(flags)
        own: Json = json.loads(self.networks.manifest)
        if own["random_weights"]:
            raise Error(f"{arguments.model} has no weights for the stock libraries to read")
        if own["scheduler"] and arguments.steps == 1:
            raise Error("the stock scheduler needs at least 2 steps")
        plain = plain_settings(own)
        self.notes = [f"Both sides run with {name} {value}, not {own[name]}" for name, value in plain.items()]
        changes = {"steps": arguments.steps, "max_hops": arguments.max_hops, "max_thought_tokens": arguments.max_tokens}
        if area := arguments.area:
            changes |= {"workspace_area": area, "encoder_area": own["encoder_area"] and min(area, own["encoder_area"])}
        self.manifest = own | plain | changes
        self.networks.manifest = json.dumps(self.manifest)
        self.picture, self.query, self.guide = self.inputs(arguments.image, arguments.prompt)

    def inputs(self, image: Path | None, prompt: str | None) -> tuple[Image.Image, str, str]:
        picture, query, guide = shapes_picture(PICTURE_SIZE), INSTRUCTION, INSTRUCTION
        if self.manifest["pictures"] == "tiles":
            row = json.loads(_native.dataset(["--task=lake", "--size=4", "--count=1"]).splitlines()[0])
            picture = as_image(_native.read_picture(b64decode(row["before"].partition(",")[2])))
            query, guide = row["query"], row["guide"]
        if image:
            picture = as_image(_native.read_picture(image))
        if min(picture.size) < TOKEN_PIXELS:
            raise Error(f"the picture needs sides of at least {TOKEN_PIXELS} pixels")
        width, height = (side // TOKEN_PIXELS * TOKEN_PIXELS for side in picture.size)
        return picture.crop((0, 0, width, height)), prompt or query, prompt or guide

    @property
    def workspace(self) -> Image.Image:
        area = self.manifest["workspace_area"]
        return resize_to_area(self.picture, area) if area else self.picture

    @property
    def from_noise(self) -> bool:
        return self.manifest["start"] == "noise"

    def folder(self, *parts: str) -> Path:
        """That of the first of the parts that the model names, for the stock libraries to read."""
        name = next(self.manifest[part] for part in parts if self.manifest[part] is not None)
        folder = MODELS / self.networks.download(name)
        if not folder.is_dir():
            raise Error(f"the stock libraries need the {parts[0]} as a folder, and {folder} is not one")
        return folder

    @property
    def shows_picture(self) -> bool:
        return "vision_config" in read_json(self.folder("controller") / "config.json")
