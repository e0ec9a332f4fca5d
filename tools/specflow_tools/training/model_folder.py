"""A model's `specflow.json` and its parts: reading the one that a run starts from, and writing the new one."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specflow import _native

from ..files import MODELS, Json
from . import InputError
from .options import Schedule

MANIFEST = "specflow.json"
PARTS = ("controller", "controller_processor", "transformer", "text_encoder", "processor", "vae", "scheduler")
PROCESSORS = {"controller": "controller_processor", "text_encoder": "processor"}
PROCESSOR_FILES = ("tokenizer", "chat_template", "preprocessor", "video_preprocessor", "special_tokens", "added_tokens")
LORAS = {"transformer": "loras", "controller": "controller_loras"}


class Manifest:
    """Its attributes are the fields of a specflow.json, which the engine has checked and given their defaults."""

    def __init__(self, written: Json) -> None:
        vars(self).update(json.loads(_native.complete_manifest(json.dumps(written))))
        self.written, self.trained = written, written.get("trained", {})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a manifest has no {name}")

    @property
    def schedules(self) -> list[Schedule]:
        return self.trained.get("schedule") or [self.schedule]

    def changed(self, trained: Json | None = None, **fields: Any) -> "Manifest":
        return Manifest(self.written | fields | {"trained": self.trained | (trained or {})})


class ModelFolder:
    def __init__(self, name: str) -> None:
        self.path = Path(name) if Path(name).exists() else MODELS / name
        if not (self.path / MANIFEST).is_file():
            raise InputError(f"{name} is neither a built-in model nor a folder with a {MANIFEST}")
        try:
            self.manifest = Manifest(json.loads((self.path / MANIFEST).read_bytes()))
        except (InputError, ValueError) as error:
            raise InputError(f"cannot use {self.path / MANIFEST}: {error}") from error

    def locate(self, name: str) -> Path:
        """A path from the model's folder, or else a hub id."""
        return _native.download(self.path, name)

    def part(self, part: str) -> Path:
        if (name := getattr(self.manifest, part)) is None:
            raise InputError(f"{self.path / MANIFEST} names no {part}")
        return self.locate(name)

    def processor(self, part: str) -> Path:
        return self.part(PROCESSORS[part] if getattr(self.manifest, PROCESSORS[part]) else part)

    def copy_processor(self, part: str, folder: Path) -> None:
        for file in self.processor(part).iterdir():
            if file.name.startswith(PROCESSOR_FILES):
                shutil.copyfile(file, folder / file.name)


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
        if part in PROCESSORS:
            self.source.copy_processor(part, self.out / part)

    def carry(self, name: str, new_name: str) -> str:
        """A LoRA refers to its base. Any other model gets copies of the folders that lay inside its source."""
        if not (self.source.path / _native.parse_lora(name)[0]).exists():
            return name
        source = self.source.path / name
        if self.new_loras or Path(name).is_absolute() or not source.is_dir():
            return str(source.resolve())
        shutil.copytree(source, self.out / new_name, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return new_name

    def finish(self, manifest: Manifest) -> None:
        """The manifest appears last, so a folder that has one is whole."""
        fields = dict(manifest.written)
        for part in (part for part in PARTS if fields.get(part) and part not in self.replaced):
            fields[part] = self.carry(fields[part], part)
        for field in (field for field in LORAS.values() if fields.get(field) and field not in self.replaced):
            fields[field] = [self.carry(name, f"{field}-{index}") for index, name in enumerate(fields[field])]
        if adapters := fields.get("task_loras"):
            fields["task_loras"] = {task: self.carry(name, f"task_loras-{task}") for task, name in adapters.items()}
        for field, name in self.new_loras.items():
            fields[field] = [*fields.get(field, []), name]
        text = json.dumps(Manifest(fields | self.replaced).written, indent=2, ensure_ascii=False)
        write_whole(self.out / MANIFEST, lambda path: path.write_text(text + "\n", encoding="utf-8"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """A run that is killed meanwhile leaves the older file."""
    staged = path.with_name(f".{path.name}")
    write(staged)
    with staged.open("rb+") as file:
        os.fsync(file.fileno())
    staged.replace(path)
