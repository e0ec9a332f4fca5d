"""The supervised loop: batches from workers, optimiser steps, curves and checkpoints."""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from accelerate.utils import send_to_device
from tqdm import tqdm

from ..files import Json
from . import InputError
from .data import FileData, GeneratedData, dice
from .model_folder import Export, Manifest, write_whole
from .muon import Muon32
from .options import Supervised
from .rows import Row
from .run import Run

MAX_GRADIENT_NORM = 1.0
PROBE_ROWS = 32
Measures = dict[str, torch.Tensor]
# Makes a pass's input, in a worker. All passes and processes of a step get equal dice, and the probe gets none.
Prepare = Callable[[Sequence[Row], Random | None], Any]


class Task(torch.nn.Module):
    """A part that is being trained. Calling it with a prepared input gives a `loss`, and perhaps other measures."""

    options: Supervised
    prepare: Prepare

    def probe(self, batch: Any) -> Measures:
        """More measures, which are too slow for every step."""
        return {}

    def export(self, export: Export) -> Manifest:
        raise NotImplementedError


@dataclass(frozen=True)
class Passes(torch.utils.data.Dataset):
    """For each step, its passes: their share of the batch, their seed and their input."""

    data: FileData | GeneratedData
    prepare: Prepare
    options: Supervised
    process: int
    processes: int

    def __getitem__(self, step: int) -> list[tuple[float, int, Any]] | InputError:
        try:
            return list(self.of(self.data.batch(step, self.process, self.processes), step))
        except InputError as error:
            # Raised in a worker, it would reach the user inside a traceback.
            return error

    def of(self, rows: Sequence[Row], step: int | None) -> Iterator[tuple[float, int, Any]]:
        seed, size = self.options.seed, self.options.rows_per_pass
        for start in range(0, len(rows), size):
            own, chunk = dice(seed, "pass", step, self.process, start), rows[start : start + size]
            torch.manual_seed(own.getrandbits(63))
            batch = self.prepare(chunk, None if step is None else dice(seed, "step", step))
            yield len(chunk) / len(rows), own.getrandbits(63), batch


def unchanged(item: Any) -> Any:
    return item


def make_optimisers(parameters: dict[str, torch.Tensor], kind: str, bf16: bool) -> list[Any]:
    def is_hidden_matrix(name: str) -> bool:
        in_a_block = any(word in name for word in ("blocks", "layers", "merger")) and "_mod" not in name
        return kind == "muon" and parameters[name].ndim == 2 and in_a_block

    matrices, others = (
        [parameters[name] for name in parameters if is_hidden_matrix(name) == side] for side in (True, False)
    )
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0 if matrices else 0.01, fused=True)
    muon = torch.optim.Muon if bf16 else Muon32
    return [adamw, muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")] if matrices else [adamw]


def learning_rate(options: Supervised, step: int, steps: int) -> float:
    rate = options.learning_rate + (options.final_rate - options.learning_rate) * step / steps
    return rate * min(1.0, (step + 1) / max(1, options.warmup_steps))


class Loop:
    def __init__(self, run: Run, task: Task) -> None:
        self.run, self.task, self.options, self.accelerator = run, task, task.options, run.accelerator
        self.parameters = {name: value for name, value in task.named_parameters() if value.requires_grad}
        self.optimisers = make_optimisers(self.parameters, self.options.optimiser, run.bf16)
        self.checkpoint = run.folder / "checkpoint.pt"
        self.step, self.curves = 0, list[Json]()
        if self.checkpoint.exists():
            self.resume()
        self.parallel = self.accelerator.prepare(task)
        self.passes = Passes(run.data, task.prepare, self.options, self.accelerator.process_index, run.processes)
        self.probe_passes = list(self.passes.of(run.data.batch(-1, 0, 1)[:PROBE_ROWS], None))

    def resume(self) -> None:
        state = torch.load(self.checkpoint, map_location="cpu")
        self.step, self.curves = state["step"], state["curves"]
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state["parameters"][name])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    def save(self) -> None:
        """Frozen weights are left out, and so is all randomness: the step decides it."""
        if self.accelerator.is_main_process:
            state = {"step": self.step, "curves": self.curves, "parameters": self.parameters}
            state["optimisers"] = [optimiser.state_dict() for optimiser in self.optimisers]
            self.run.begin()
            write_whole(self.checkpoint, lambda path: torch.save(state, path))

    def take_step(self, passes: list[tuple[float, int, Any]]) -> Measures:
        totals: Measures = defaultdict(float)
        for index, (share, seed, batch) in enumerate(passes, 1):
            torch.manual_seed(seed)
            with nullcontext() if index == len(passes) else self.accelerator.no_sync(self.parallel):
                measures = self.parallel(send_to_device(batch, self.accelerator.device))
                self.accelerator.backward(measures["loss"] * share)
            for name, value in measures.items():
                totals[name] += value.detach() * share
        totals["gradient_norm"] = torch.nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
        if not math.isfinite(totals["gradient_norm"]):
            raise InputError(f"the gradient is not finite at step {self.step + 1}: try a lower --learning-rate")
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate(self.options, self.step, self.run.steps)
            optimiser.step()
            optimiser.zero_grad()
        self.step += 1
        return totals

    @torch.no_grad()
    def probe(self) -> dict[str, float]:
        """On the same rows and noise each time, so that it moves only as the weights do."""
        totals: dict[str, float] = defaultdict(float)
        for share, seed, batch in self.probe_passes:
            torch.manual_seed(seed)
            batch = send_to_device(batch, self.accelerator.device)
            for name, value in (self.task(batch) | self.task.probe(batch)).items():
                totals[f"probe_{name}"] += float(value) * share
        return dict(totals)

    def log(self, point: Json) -> None:
        self.curves.append({"step": self.step, **point})
        if self.accelerator.is_main_process:
            with (self.run.folder / "curves.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.curves[-1]) + "\n")

    def train(self) -> None:
        options, steps, is_main = self.options, self.run.steps, self.accelerator.is_main_process
        if is_main:
            self.run.write_curves(self.curves)
        if self.step == 0:
            self.log(self.probe())
        remaining, workers = range(self.step, steps), min(options.workers, os.cpu_count() or 1)
        loader = torch.utils.data.DataLoader(
            self.passes, batch_size=None, sampler=remaining, num_workers=workers, collate_fn=unchanged
        )
        recent, since = [], time.perf_counter()
        for passes in (bar := tqdm(loader, initial=self.step, total=steps, disable=None if is_main else True)):
            if isinstance(passes, InputError):
                raise passes
            recent.append(self.take_step(passes))
            saves = self.step % options.save_every == 0 or self.step == steps
            if saves or self.step % options.log_every == 0:
                means = {name: torch.stack([step[name] for step in recent]).mean() for name in recent[0]}
                point = {name: float(self.accelerator.reduce(mean, "mean")) for name, mean in means.items()}
                point["seconds_per_step"] = (time.perf_counter() - since) / len(recent)
                self.log(
                    point
                    | {"learning_rate": learning_rate(options, self.step - 1, steps)}
                    | (self.probe() if saves else {})
                )
                bar.set_postfix(loss=point["loss"])
                if saves:
                    self.save()
                recent, since = [], time.perf_counter()


def fit(run: Run, task: Task) -> None:
    Loop(run, task).train()
    if run.accelerator.is_main_process:
        export = Export(run.model, run.options.out)
        export.finish(run.with_facts(task.export(export)))
    run.accelerator.end_training()
