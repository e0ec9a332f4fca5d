"""What every kind of training starts from: its processes, its model, its data, and a folder that it alone writes."""

import json
import math
from contextlib import AbstractContextManager
from typing import Any, Self

import filelock
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from pydantic import TypeAdapter

from ..files import Json, read_json, write_json
from ..stock import Runtime
from . import InputError
from .data import FileData, GeneratedData
from .model_folder import Manifest, ModelFolder, write_whole
from .options import FREE_TO_CHANGE, Flow, Grpo, Options
from .preprocessor import Preprocessor
from .rows import Part

STATE_FOLDER = "training"


def flags(options: Options) -> Json:
    return TypeAdapter(type(options)).dump_python(options, mode="json", exclude=FREE_TO_CHANGE)


class Run:
    def __init__(self, options: Options) -> None:
        self.options, self.folder = options, options.out / STATE_FOLDER
        # The text outputs of the flow's last block are never read.
        parallel = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        self.accelerator = Accelerator(kwargs_handlers=[parallel], mixed_precision="no")
        device, self.processes = self.accelerator.device, self.accelerator.num_processes
        self.bf16 = device.type == "cuda" if options.bf16 is None else options.bf16
        self.runtime = Runtime(str(device), torch.bfloat16 if self.bf16 else torch.float32)

        self.model = ModelFolder(options.model)
        self.part: Part = "flow" if isinstance(options, Flow) else "controller"
        language_model = "text_encoder" if self.part == "flow" else "controller"
        preprocessor = Preprocessor(self.model, self.model.manifest, language_model)
        # TRL makes its own batches, of single rows.
        batch_size = 1 if isinstance(options, Grpo) else options.batch_size
        self.data: FileData | GeneratedData
        if options.data:
            part: Part = "reward" if isinstance(options, Grpo) and options.reward else self.part
            self.data = FileData(options.data, part, preprocessor, batch_size, options.seed)
            batches = options.epochs * len(self.data.batches)
            self.steps = options.steps or math.ceil(batches * batch_size / (options.batch_size * self.processes))
        elif options.steps:
            self.data, self.steps = GeneratedData(options, self.part, batch_size), options.steps
        else:
            raise InputError("generated levels never run out, so give --steps; or give --data")
        self.manifest = self.model.manifest
        if self.data.facts.has_other_pictures and self.manifest.pictures == "tiles":
            self.manifest = self.manifest.changed(pictures="any")
        self.lock = filelock.FileLock(self.folder / "lock", blocking=False)
        torch.manual_seed(options.seed)

    def __enter__(self) -> Self:
        out = self.options.out
        if (settings := self.folder / "settings.json").exists():
            # A run that is older than an option had its default.
            defaults = flags(type(self.options)(model=self.options.model, out=out))
            earlier, now = defaults | read_json(settings), self.settings()
            if changes := [f"{name} was {earlier.get(name)}" for name in now if earlier.get(name) != now[name]]:
                raise InputError(f"{out} holds a run with other settings ({'; '.join(changes)}): give another --out")
        if self.accelerator.is_main_process:
            if out.exists() and any(out.iterdir()) and not settings.exists() and not self.is_unused():
                raise InputError(f"{out} is not empty, and holds no run to resume")
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire()
            except filelock.Timeout as error:
                raise InputError(f"another run is writing to {out}") from error
        self.accelerator.wait_for_everyone()
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def is_unused(self) -> bool:
        """Whether the folder holds only what a run leaves before its first checkpoint."""
        return list(self.options.out.iterdir()) == [self.folder] and (self.folder / "lock").exists()

    def begin(self) -> None:
        """Called before the first checkpoint, so that a run that failed before it may be given other settings."""
        write_whole(self.folder / "settings.json", lambda path: write_json(path, self.settings()))

    def settings(self) -> Json:
        command = type(self.options).__name__.lower()
        return {"command": command, "processes": self.processes, "data_sha256": self.data.digest} | flags(self.options)

    def write_curves(self, points: list[Json]) -> None:
        text = "".join(json.dumps(point) + "\n" for point in points)
        write_whole(self.folder / "curves.jsonl", lambda path: path.write_text(text, encoding="utf-8"))

    def autocast(self) -> AbstractContextManager[Any]:
        """For the networks alone: the DCT and the losses stay in f32."""
        return torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.bf16)

    def with_facts(self, manifest: Manifest) -> Manifest:
        """Adds what the data taught."""
        facts, trained = self.data.facts, {}
        earlier_sides = [] if self.options.weights == "scratch" else manifest.trained.get("level_side", [])
        if facts.level_sides:
            trained["level_side"] = [bound([*facts.level_sides, *earlier_sides]) for bound in (min, max)]
        modes = ["image" if self.part == "flow" else "text"] * facts.has_whole_routes
        if mode := self.options.mode:
            manifest, modes = manifest.changed(mode=mode), [*modes, mode]
        if modes:
            trained["mode"] = list(dict.fromkeys([*manifest.trained.get("mode", ["specflow"]), *modes]))
        if self.part == "flow":
            return manifest.changed(trained)
        # A token is at least a byte, and one more ends the thought.
        return manifest.changed(
            trained, max_thought_tokens=max(manifest.max_thought_tokens, facts.longest_thought_bytes + 1)
        )
