"""A loaded model, and what can be asked of it."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from . import _native
from .batching import Finish, run_all, run_one
from .episode import Episode
from .pictures import Picture, Pixels, as_file
from .results import ChatResult, EditResult, SolveResult

Item = TypeVar("Item")
Result = TypeVar("Result")
File = str | os.PathLike[str]
Judge = Callable[[SolveResult], bool]


def as_json(settings: dict[str, Any]) -> str:
    """None leaves a setting at the model's default. NumPy's and PyTorch's numbers count as Python's."""
    given = {name: value for name, value in settings.items() if value is not None}
    return json.dumps(given, default=lambda value: value.tolist(), allow_nan=False)


def as_list(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def with_pictures(prompts: str | list[str], images: Any) -> Any:
    """Pairs each prompt with its pictures."""
    if isinstance(prompts, str):
        return prompts, as_list(images)
    each = [None] * len(prompts) if images is None else as_list(images)
    if len(each) != len(prompts):
        raise _native.Error(f"there are {len(prompts)} prompts, and images for {len(each)}")
    return [(prompt, as_list(pictures)) for prompt, pictures in zip(prompts, each, strict=True)]


class Engine:
    """Any thread may call it, and calls from several threads share passes.

    The arguments are the flags of `specflow batch`, with the same defaults.
    """

    def __init__(
        self,
        model: File = "nano",
        *,
        device: Literal["auto", "cpu", "cuda"] | None = None,
        devices: Sequence[int] = (),
        quantization: Literal["none", "fp8", "fp8-attention"] | None = None,
        lora: File | Sequence[File] = (),
        controller_lora: File | Sequence[File] = (),
        lora_modules: Mapping[str, File] | None = None,
        transformer: File | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
    ) -> None:
        options = {name.replace("_", "-"): as_list(value) for name, value in locals().items() if name != "self"}
        options["lora-modules"] = [f"{name}={file}" for name, file in (lora_modules or {}).items()]
        self._native = _native.Engine([f"--{name}={value}" for name, values in options.items() for value in values])

    def _run(
        self, inputs: Item | list[Item], start: Callable[[Item], _native.Call], finish: Finish[Result], keep_going: bool
    ) -> Any:
        if isinstance(inputs, list):
            return run_all(inputs, start, finish, self._native.places, keep_going)
        return run_one(lambda: start(inputs), finish)

    def _start_episode(
        self,
        source: Picture,
        prompt: str | None,
        settings: dict[str, Any],
        forced: tuple[list[str], dict[int, bytes | Path]],
    ) -> _native.Call:
        return self._native.solve(
            source if isinstance(source, str) else as_file(source), prompt, as_json(settings), forced
        )

    @overload
    def solve(
        self, source: Picture, prompt: str | None = None, *, judge: Judge | None = None, **settings: Any
    ) -> SolveResult: ...
    @overload
    def solve(
        self, source: list[Any], prompt: str | None = None, *, judge: Judge | None = None, **settings: Any
    ) -> list[SolveResult]: ...
    def solve(
        self,
        source: Picture | list[Any],
        prompt: str | None = None,
        *,
        judge: Judge | None = None,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> SolveResult | list[SolveResult]:
        """Solves a level, or answers a prompt about a picture. A `str` is a level's text, and a `Path` a file.

        `settings` are those of a batch's row, such as `steps`, `guidance`, `mode` and `seed`.
        """

        def finish(fields: str, pictures: list[Pixels]) -> SolveResult:
            result = SolveResult._of(fields, pictures)
            warn(result.report)
            return replace(result, solved=bool(judge(result))) if judge else result

        def start(source: Any) -> _native.Call:
            return self._start_episode(source, prompt, settings, ([], {}))

        results: SolveResult | list[SolveResult] = self._run(source, start, finish, return_exceptions)
        return results

    def episode(self, source: Picture, prompt: str | None = None, **settings: Any) -> Episode:
        """The episode of `solve`, to step through and to intervene in."""

        def run(thoughts: list[str], pictures: dict[int, bytes | Path]) -> SolveResult:
            return run_one(lambda: self._start_episode(source, prompt, settings, (thoughts, pictures)), SolveResult._of)

        return Episode(run)

    @overload
    def chat(
        self, prompt: str = "", images: Picture | Sequence[Picture] | None = None, **settings: Any
    ) -> ChatResult: ...
    @overload
    def chat(self, prompt: list[str], images: Sequence[Any] | None = None, **settings: Any) -> list[ChatResult]: ...
    def chat(
        self, prompt: str | list[str] = "", images: Any = None, *, return_exceptions: bool = False, **settings: Any
    ) -> ChatResult | list[ChatResult]:
        """Asks the controller alone. With a list of prompts, `images` has an entry for each.

        `settings` are those of a batch's row, such as `max_tokens`, `temperature`, `structured_outputs` and `lora`.
        OpenAI's `messages` may take the place of the prompt.
        """
        if settings.get("messages") is not None and (prompt or images is not None):
            raise _native.Error("give either messages, or a prompt and its images")

        def start(item: tuple[str, list[Picture]]) -> _native.Call:
            return self._native.chat(item[0], list(map(as_file, item[1])), as_json(settings))

        results: ChatResult | list[ChatResult] = self._run(
            with_pictures(prompt, images), start, ChatResult._of, return_exceptions
        )
        return results

    @overload
    def edit(self, prompt: str, images: Picture | Sequence[Picture], **settings: Any) -> EditResult: ...
    @overload
    def edit(self, prompt: list[str], images: Sequence[Any], **settings: Any) -> list[EditResult]: ...
    def edit(
        self,
        prompt: str | list[str],
        images: Any,
        *,
        latents: Any = None,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> EditResult | list[EditResult]:
        """Edits pictures with the flow model alone. With a list of prompts, `images` has an entry for each.

        `settings` are those of a batch's row, such as `width`, `height`, `steps`, `n` and `lora`.
        `latents` is the starting noise as diffusers packs it: a tensor or an array of `[1, tokens, 64]`.
        """
        noise = None if latents is None else (list(latents.shape), latents.flatten().tolist())

        def start(item: tuple[str, list[Picture]]) -> _native.Call:
            return self._native.edit(item[0], list(map(as_file, item[1])), as_json(settings), noise)

        def finish(fields: str, pictures: list[Pixels]) -> EditResult:
            result = EditResult._of(fields, pictures)
            warn(result.report)
            return result

        results: EditResult | list[EditResult] = self._run(
            with_pictures(prompt, images), start, finish, return_exceptions
        )
        return results


def warn(report: dict[str, Any]) -> None:
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=1)
