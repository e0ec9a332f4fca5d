"""What the engine's methods return."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from PIL import Image

from . import _native
from .pictures import Pixels, as_file, as_image, png

NOTEBOOK_COMPRESSION = 6


@dataclass(frozen=True)
class SolveResult:
    solved: bool | None
    """Whether the plan solves the level, or what the caller's judge said. It is None for a question without one."""
    plan: list[str]
    answer: str | None
    thoughts: list[str]
    images: list[Image.Image] = field(repr=False)
    """The workspace that each thought looked at."""
    report: dict[str, Any] = field(repr=False)
    """The fields of `specflow solve --json`."""

    @classmethod
    def _of(cls, fields: str, pictures: list[Pixels]) -> Self:
        report, images = json.loads(fields), [as_image(pixels) for pixels in pictures]
        return cls(report["solved"], report["plan"], report["answer"], report["thoughts"], images, report)

    def film_strip(self) -> Image.Image:
        captions = [f"{hop}. {thought}" for hop, thought in enumerate(self.thoughts)] or [""]
        return as_image(_native.film_strip(list(zip(map(as_file, self.images), captions, strict=True))))

    def _repr_png_(self) -> bytes:
        return png(self.film_strip(), NOTEBOOK_COMPRESSION)


@dataclass(frozen=True)
class ChatResult:
    text: str
    finish_reason: str
    """`stop`, or `length` if the reply ran out of tokens."""
    reasoning: str | None
    """What a Thinking model wrote before the text."""
    report: dict[str, Any] = field(repr=False)
    """The token ids, the seed, and the seconds and FLOPs by phase."""

    @classmethod
    def _of(cls, fields: str, _pictures: list[Pixels]) -> Self:
        report = json.loads(fields)
        return cls(report["text"], report["finish_reason"], report.get("reasoning"), report)


@dataclass(frozen=True)
class EditResult:
    images: list[Image.Image]
    """One for each of the `n` seeds."""
    report: dict[str, Any] = field(repr=False)
    """The settings, any warnings, and the seconds and FLOPs."""

    @classmethod
    def _of(cls, fields: str, pictures: list[Pixels]) -> Self:
        return cls(list(map(as_image, pictures)), json.loads(fields))

    @property
    def image(self) -> Image.Image:
        return self.images[0]

    def _repr_png_(self) -> bytes:
        return png(self.image, NOTEBOOK_COMPRESSION)
