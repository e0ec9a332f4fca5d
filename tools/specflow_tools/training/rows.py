"""The rows of a data set: one hop each, as `specflow dataset` writes them or as users bring them."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from specflow import _native

from ..files import Json
from . import InputError
from .options import Task, describe

# What learns from the rows. GRPO with a user's reward needs less of them than the controller does.
Part = Literal["flow", "controller", "reward"]
Role = Literal["first", "previous", "before", "after"]
ONE_OBJECT = "each line must be one JSON object"


class Row(BaseModel):
    before: str
    after: str | None = None
    first: str | None = None
    previous: str | None = None
    guide: str | None = None
    thought: str | None = None
    query: str | None = None
    trace: list[str] = []
    earlier: list[str] = []
    task: Task | None = None
    # Not from the file: the folder that its pictures' names start from, and its place for messages.
    folder: Path
    place: str
    # All of its fields, for a reward to read.
    as_written: Json = {}

    @property
    def is_whole_route(self) -> bool:
        answers = (self.thought or "").startswith(("ACTION_PLAN:", "ANSWER:"))
        return answers and self.task is not None and self.after is not None and self.guide is None

    @property
    def is_detour(self) -> bool:
        """Whether a level's drawing is one that the expert would not have asked for."""
        return self.task is not None and self.guide is not None and self.thought is None

    def with_earlier_hops(self) -> list["Row"]:
        """A row for each workspace that `--mode accumulate` shows, as its `before`."""
        if len(self.earlier) != len(self.trace):
            raise InputError(f"{self.place}: to accumulate, `earlier` needs a picture for each thought of the `trace`")
        return [*(self.model_copy(update={"before": name}) for name in self.earlier), self]

    def teaches(self, part: Part) -> bool:
        if part == "reward":
            return self.query is not None
        if part == "controller":
            if self.thought is not None and self.query is None:
                raise InputError(f"{self.place}: a row with a thought needs a query")
            return self.thought is not None
        if (self.after is None) != (self.guide is None) and not self.is_whole_route:
            raise InputError(f"{self.place}: a drawing needs both `guide` and `after`")
        return self.after is not None

    @contextmanager
    def file(self, role: Role) -> Iterator[Path | bytes]:
        name = getattr(self, role) or self.before
        try:
            if name.startswith("data:"):
                yield base64.b64decode(name.partition(";base64,")[2])
            else:
                yield self.folder / name.replace("\\", "/")
        except (InputError, ValueError) as error:
            raise InputError(f"{self.place}: cannot read `{role}`: {error}") from error

    def size(self, role: Role) -> tuple[int, int]:
        """The upright width and height."""
        with self.file(role) as file:
            return _native.picture_size(file)


def numbered_lines(content: bytes, name: str) -> list[tuple[int, str]]:
    """Those that are not blank."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is neither UTF-8 nor UTF-16: {error}") from error
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def parse_rows(content: bytes, name: str, folder: Path) -> list[Row]:
    rows = []
    for number, line in numbered_lines(content, name):
        place = f"{name}, line {number}"
        try:
            fields = json.loads(line)
            if not isinstance(fields, dict):
                raise ValueError(ONE_OBJECT)
            rows.append(Row.model_validate(fields | {"folder": folder, "place": place, "as_written": fields}))
        except json.JSONDecodeError as error:
            raise InputError(f"{place}: {ONE_OBJECT} ({error.msg} at column {error.colno})") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {describe(error)}") from error
    return rows
