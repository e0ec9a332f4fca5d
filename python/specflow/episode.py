"""An episode that is stepped hop by hop, with thoughts or pictures replaced."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ._native import Error
from .pictures import Picture, as_file
from .results import SolveResult

Run = Callable[[list[str], dict[int, bytes | Path]], SolveResult]


@dataclass(frozen=True)
class Hop:
    index: int
    image: Image.Image = field(repr=False)
    """What the controller saw."""
    thought: str


class Episode:
    """Results are repeatable, so the episode runs to its end at once, and again after each replacement."""

    def __init__(self, run: Run) -> None:
        self._run, self._next = run, 0
        self._pictures: dict[int, bytes | Path] = {}
        self.result = run([], {})
        """How the episode ends if nothing more is replaced."""

    @property
    def done(self) -> bool:
        return self._next >= len(self.result.thoughts)

    def step(self, *, thought: str | None = None, image: Picture | None = None) -> Hop:
        """Takes the next hop. `image` replaces what the flow drew for it, and `thought` what the controller says."""
        if self.done:
            raise Error("the episode has ended")
        index = self._next
        if thought is not None or image is not None:
            thoughts = self.result.thoughts[:index] + ([] if thought is None else [thought])
            pictures = self._pictures | ({} if image is None else {index: as_file(image)})
            result = self._run(thoughts, pictures)
            if len(result.thoughts) <= index:
                raise Error("the replacement does not fit the context")
            self.result, self._pictures = result, pictures
        self._next += 1
        return Hop(index, self.result.images[index], self.result.thoughts[index])

    def __iter__(self) -> Iterator[Hop]:
        while not self.done:
            yield self.step()
