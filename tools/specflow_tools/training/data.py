"""Batches of rows. The seed, the step and the process decide each one, so a resumed run gets the same."""

import hashlib
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

from specflow import _native

from . import InputError
from .options import Options
from .preprocessor import Preprocessor
from .rows import Part, Role, Row, parse_rows

ROWS_FILE = "hops.jsonl"
TILE = 8
# The expert's longest thought for one hop is shorter.
HOP_THOUGHT_BYTES = 63


def dice(*key: object) -> Random:
    return Random(repr(key))


@dataclass(frozen=True)
class Facts:
    """What a model that was trained on the data should say of itself."""

    level_sides: set[int]
    has_other_pictures: bool
    has_whole_routes: bool
    longest_thought_bytes: int


class FileData:
    def __init__(self, path: Path, part: Part, preprocessor: Preprocessor, batch_size: int, seed: int) -> None:
        path = path / ROWS_FILE if path.is_dir() else path
        content = path.read_bytes()
        self.digest, self.batch_size, self.seed = hashlib.sha256(content).hexdigest(), batch_size, seed
        rows = [row for row in parse_rows(content, str(path), path.parent) if row.teaches(part)]
        if not rows:
            needs = {"flow": "`guide` and `after`", "controller": "a `thought`", "reward": "a `query`"}[part]
            raise InputError(f"{path} has no row with {needs}, which the {part} needs")

        # A batch's pictures have one size.
        self.groups: dict[tuple[int, int], list[Row]] = defaultdict(list)
        sides = set()
        others: list[Role] = ["first", "after" if part == "flow" else "previous"]
        for row in rows:
            fitted = preprocessor.workspace_size(row, "before")
            for role in others:
                if getattr(row, role) and preprocessor.workspace_size(row, role) != fitted:
                    sizes = f"`{role}` is {row.size(role)} pixels, and `before` is {row.size('before')}"
                    raise InputError(f"{row.place}: {sizes}")
            self.groups[fitted].append(row)
            if row.task:
                sides |= {pixels // TILE for pixels in row.size("before")}
        longest = max(len((row.thought or "").encode()) for row in rows)
        self.facts = Facts(sides, not all(row.task for row in rows), any(row.is_whole_route for row in rows), longest)
        self.epoch, self.batches = 0, self.shuffled(0)

    def shuffled(self, epoch: int) -> list[list[Row]]:
        random, batches = dice(self.seed, "epoch", epoch), []
        for group in self.groups.values():
            rows = random.sample(group, len(group))
            batches += [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]
        return random.sample(batches, len(batches))

    def batch(self, step: int, process: int, processes: int) -> list[Row]:
        epoch, index = divmod(step * processes + process, len(self.batches))
        if epoch != self.epoch:
            self.epoch, self.batches = epoch, self.shuffled(epoch)
        return self.batches[index]


class GeneratedData:
    """New levels for every batch, from the engine, which alone knows the rules and the tiles."""

    digest = None

    def __init__(self, options: Options, part: Part, batch_size: int) -> None:
        self.options, self.part, self.batch_size = options, part, batch_size
        sides = {side for size in options.size for side in rows_and_columns(size)}
        is_whole = options.style == "whole"
        self.facts = Facts(sides, False, is_whole, HOP_THOUGHT_BYTES + is_whole * 2 * max(sides) ** 2)
        # A size that cannot be generated must not wait for its first batch to say so.
        for size in set(options.size):
            self.generate(size, 1, options.seed)

    def batch(self, step: int, process: int, processes: int) -> list[Row]:
        options, count = self.options, self.batch_size
        # All processes take one size, so that none waits for another.
        size = dice(options.seed, "size", step).choice(options.size)
        if options.batch_cells:
            rows, columns = rows_and_columns(size)
            count = min(count, max(1, options.batch_cells // (rows * columns)))
        return self.generate(size, count, dice(options.seed, "levels", step, process).getrandbits(64))

    def generate(self, size: str, count: int, seed: int) -> list[Row]:
        options = self.options
        sample = "accumulate" if options.mode == "accumulate" and self.part == "controller" else self.part
        flags = {"task": ",".join(options.task), "size": size, "count": count, "seed": seed, "sample": sample}
        flags |= {"style": options.style, "unsolvable": options.unsolvable}
        words = [f"--{name}={value}" for name, value in flags.items()]
        words += ["--varied"] * options.varied + [f"--exclude={path}" for path in options.exclude]
        try:
            content = run_dataset(options.binary, words) if options.binary else _native.dataset(words)
        except (InputError, OSError) as error:
            raise InputError(f"cannot generate levels: {error}") from error
        return parse_rows(content, "generated levels", Path())


def run_dataset(binary: str, flags: list[str]) -> bytes:
    done = subprocess.run([binary, "dataset", *flags], capture_output=True, env=os.environ | {"RAYON_NUM_THREADS": "1"})
    if done.returncode:
        raise InputError(done.stderr.decode().removeprefix("error: ").strip())
    return done.stdout


def rows_and_columns(size: str) -> tuple[int, int]:
    rows, _, columns = size.lower().partition("x")
    return int(rows), int(columns or rows)
