"""Batches of rows. The seed, the step and the process decide each one, so a resumed run gets the same."""

import hashlib
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

from . import InputError
from .framing import Framing
from .options import Options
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
    def __init__(self, path: Path, part: Part, framing: Framing, batch_size: int, seed: int) -> None:
        path = path / ROWS_FILE if path.is_dir() else path
        content = path.read_bytes()
        self.digest, self.batch_size, self.seed = hashlib.sha256(content).hexdigest(), batch_size, seed
        rows = [row for row in parse_rows(content, str(path), path.parent) if row.teaches(part)]
        if not rows:
            needs = "`guide` and `after`" if part == "flow" else "a `thought`"
            raise InputError(f"{path} has no row with {needs}, which the {part} learns from")

        # A batch's pictures have one size.
        self.groups: dict[tuple[int, int], list[Row]] = defaultdict(list)
        sides = set()
        others: list[Role] = ["first", "after" if part == "flow" else "previous"]
        for row in rows:
            size = row.size("before")
            fitted = framing.workspace_size(size, row)
            for role in others:
                if getattr(row, role) and framing.workspace_size(row.size(role), row) != fitted:
                    raise InputError(f"{row.place}: `{role}` is {row.size(role)} pixels, and `before` is {size}")
            self.groups[fitted].append(row)
            sides |= {pixels // TILE for pixels in size if row.task}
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
        command = [options.binary, "dataset", *(f"--{name}={value}" for name, value in flags.items())]
        command += ["--varied"] * options.varied + [f"--exclude={path}" for path in options.exclude]
        try:
            done = subprocess.run(command, capture_output=True, env=os.environ | {"RAYON_NUM_THREADS": "1"})
        except OSError as error:
            raise InputError(f"cannot run the engine to generate levels ({error}); give --binary or --data") from error
        if done.returncode:
            raise InputError(f"cannot generate levels: {done.stderr.decode().removeprefix('error: ').strip()}")
        return parse_rows(done.stdout, "generated levels", Path())


def rows_and_columns(size: str) -> tuple[int, int]:
    rows, _, columns = size.lower().partition("x")
    return int(rows), int(columns or rows)
