"""A model's `specflow.json` and its parts: reading the one that a run starts from, and writing the new one."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import huggingface_hub
from pydantic import BaseModel, ValidationError

from ..files import MODELS, Json
from . import InputError
from .options import Schedule, describe

MANIFEST = "specflow.json"
PARTS = ("controller", "controller_processor", "transformer", "text_encoder", "processor", "vae", "scheduler")
PROCESSORS = {"controller": "controller_processor", "text_encoder": "processor"}
PROCESSOR_FILES = ("tokenizer", "chat_template", "preprocessor", "video_preprocessor", "special_tokens", "added_tokens")
LORAS = {"transformer": "loras", "controller": "controller_loras"}
HUB_ID = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<inside>.+))?")
STRENGTH = re.compile(r":[-+.\deE]+$")


class Manifest(BaseModel, extra="allow", frozen=True):
    """The fields that training reads. The others are passed on as they are."""

    version: Literal[1]
    transformer: str
    text_encoder: str
    controller: str | None = None
    processor: str | None = None
    controller_processor: str | None = None
    vae: str | None = None
    scheduler: str | None = None
    loras: list[str] = []
    controller_loras: list[str] = []

    start: Literal["workspace", "noise"]
    block: int
    bands: list[int]
    schedule: Schedule
    steps: int
    guidance: float
    negative_prompt: str = ""
    rescale: bool = False
    shift: float | None = None
    resize: bool = True
    picture_labels: bool = True
    whole_references: bool = False

    condition: Literal["guide", "trace"]
    condition_template: str
    condition_skip: int = 0
    picture_template: str = ""
    workspace_area: int | None = None
    encoder_area: int | None = None
    view_area: int | None = None

    max_thought_tokens: int = 256
    pictures: Literal["any", "tiles"] = "any"
    prompts: dict[str, str] = {}
    image_prompts: dict[str, str] = {}
    question_prompt: str | None = None
    trained: Json = {}

    @property
    def schedules(self) -> list[Schedule]:
        return self.trained.get("schedule") or [self.schedule]

    def changed(self, trained: Json | None = None, **fields: Any) -> "Manifest":
        return self.model_copy(update=fields | {"trained": self.trained | (trained or {})})


class ModelFolder:
    def __init__(self, name: str) -> None:
        self.path = Path(name) if Path(name).exists() else MODELS / name
        if not (self.path / MANIFEST).is_file():
            raise InputError(f"{name} is neither a built-in model nor a folder with a {MANIFEST}")
        try:
            self.manifest = Manifest.model_validate_json((self.path / MANIFEST).read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError) as error:
            raise InputError(f"cannot use {self.path / MANIFEST}: {describe(error)}") from error

    def locate(self, name: str) -> Path:
        """A path from the model's folder, or else a hub id."""
        if (self.path / name).exists():
            return self.path / name
        if not (found := HUB_ID.fullmatch(name)):
            raise InputError(f"{self.path / name} does not exist, and {name} is no hub id")
        inside, revision = found["inside"] or "", unquote(found["revision"] or "main")
        wanted = [inside, f"{inside}/*"] if inside else None
        return Path(
            huggingface_hub.snapshot_download(found["repository"], revision=revision, allow_patterns=wanted), inside
        )

    def part(self, part: str) -> Path:
        if (name := getattr(self.manifest, part)) is None:
            raise InputError(f"{self.path / MANIFEST} names no {part}")
        return self.locate(name)

    def processor(self, part: str) -> Path:
        return self.part(PROCESSORS[part] if getattr(self.manifest, PROCESSORS[part]) else part)


class Export:
    """A new model, which has the parts of its source that are not replaced."""

    def __init__(self, source: ModelFolder, out: Path) -> None:
        self.source, self.out = source, out
        self.replaced: Json = {}
        self.new_loras: dict[str, str] = {}

    def add_lora(self, part: str, save: Callable[[Path], None]) -> None:
        self.new_loras[LORAS[part]] = name = f"{part}-lora"
        save(self.out / name)

    def replace(self, part: str, save: Callable[[Path], None]) -> None:
        """The part's LoRAs must have been merged into it."""
        save(self.out / part)
        self.replaced[part] = part
        if part in PROCESSORS and getattr(self.source.manifest, PROCESSORS[part]):
            self.replaced[PROCESSORS[part]] = None
        if part in LORAS and getattr(self.source.manifest, LORAS[part]):
            self.replaced[LORAS[part]] = []
        # The libraries write configs in their newest dialect, and training changes nothing in them.
        for file in self.source.part(part).glob("*config.json"):
            shutil.copyfile(file, self.out / part / file.name)
        for file in self.source.processor(part).iterdir() if part in PROCESSORS else []:
            if file.name.startswith(PROCESSOR_FILES):
                shutil.copyfile(file, self.out / part / file.name)

    def carry(self, name: str, new_name: str) -> str:
        """A LoRA refers to its base. Any other model gets copies of the folders that lay inside its source."""
        if not (self.source.path / STRENGTH.sub("", name)).exists():
            return name
        source = self.source.path / name
        if self.new_loras or Path(name).is_absolute() or not source.is_dir():
            return str(source.resolve())
        shutil.copytree(source, self.out / new_name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return new_name

    def finish(self, manifest: Manifest) -> None:
        """The manifest appears last, so a folder that has one is whole."""
        fields = manifest.model_dump(exclude_unset=True)
        for part in (part for part in PARTS if fields.get(part) and part not in self.replaced):
            fields[part] = self.carry(fields[part], part)
        for field in (field for field in LORAS.values() if fields.get(field) and field not in self.replaced):
            fields[field] = [self.carry(name, f"{field}-{index}") for index, name in enumerate(fields[field])]
        for field, name in self.new_loras.items():
            fields[field] = [*fields.get(field, []), name]
        text = Manifest.model_validate(fields | self.replaced).model_dump_json(exclude_unset=True, indent=2)
        write_whole(self.out / MANIFEST, lambda path: path.write_text(text + "\n", encoding="utf-8"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """A run that is killed meanwhile leaves the older file."""
    staged = path.with_name(f".{path.name}")
    write(staged)
    with staged.open("rb+") as file:
        os.fsync(file.fileno())
    staged.replace(path)
