"""The flags of each command. The defaults are the paper's."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

Share = Annotated[float, Field(ge=0, le=1)]
Schedule = Literal["cosine", "linear", "fixed", "dense"]
Task = Literal["maze", "lake", "room"]
Size = Annotated[str, Field(pattern=r"^\d+([xX]\d+)?$")]
NotEmpty = Field(min_length=1)

# A run may be resumed with other values of these, since they do not change what it learns.
FREE_TO_CHANGE = {"out", "binary", "workers", "save_every", "gradient_checkpointing"}


def describe(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ") for fault in error.errors()
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    """The model to start from: a folder with a specflow.json, or `nano` or `qwen`."""
    out: Path
    """A new folder for the trained model and the run's state."""
    weights: Literal["lora", "all", "scratch"] = "lora"
    """Train a LoRA, all of the part's weights, or new weights in the shape of its config."""
    lora_rank: PositiveInt = 32
    mode: Literal["specflow", "text", "accumulate", "image"] | None = None
    """What the new model runs in by default. With `accumulate` a controller sees each row's `earlier` pictures too."""

    data: Path | None = None
    """A file of rows, or a folder with a hops.jsonl. Without it, `specflow dataset` makes new levels for each step."""
    task: Annotated[tuple[Task, ...], NotEmpty] = ("maze", "lake", "room")
    """The tasks of generated levels. Repeat one to make it likelier."""
    size: Annotated[tuple[Size, ...], NotEmpty] = ("8",)
    """Their sizes, such as 8 or 2x20. Each batch has one."""
    varied: bool = False
    """Also mazes with branches and loops, and lakes with few or many holes."""
    unsolvable: Share = 0.0
    """The share of generated mazes and lakes that have no solution."""
    style: Literal["hops", "detail", "whole"] = "hops"
    """How the expert thinks; see `specflow dataset --help`."""
    exclude: tuple[Path, ...] = ()
    """Levels that must not be generated, such as a benchmark's."""
    batch_cells: PositiveInt | None = None
    """Give a batch of large generated levels fewer rows, so that it has at most this many cells."""
    binary: str | None = None
    """A `specflow` binary to generate the levels, in place of the installed module."""

    steps: PositiveInt | None = None
    """Optimiser steps. Generated levels need it, and with --data it replaces --epochs."""
    epochs: PositiveInt = 5
    batch_size: PositiveInt = 4
    """Rows in a step, for each process."""
    micro_batch: PositiveInt | None = None
    """Rows in one pass. The default is 1 for a LoRA, and else the whole batch."""
    learning_rate: PositiveFloat = 1e-4
    final_learning_rate: NonNegativeFloat | None = None
    """The rate falls to this in a straight line. By default it stays."""
    warmup_steps: NonNegativeInt = 0
    seed: NonNegativeInt = 0
    bf16: bool | None = None
    """Compute in bf16, as is the default on a GPU. Trained weights stay in f32."""
    gradient_checkpointing: bool | None = None
    """Save memory by computing each block twice. The default for a LoRA."""
    workers: NonNegativeInt = 4
    """Processes that prepare batches, for each training process."""
    log_every: PositiveInt = 10
    """Steps between two points of the curves."""
    save_every: PositiveInt = 200
    """Steps between two checkpoints."""

    @property
    def is_lora(self) -> bool:
        return self.weights == "lora"

    @property
    def final_rate(self) -> float:
        return self.learning_rate if self.final_learning_rate is None else self.final_learning_rate

    @property
    def rows_per_pass(self) -> int:
        return self.micro_batch or (1 if self.is_lora else self.batch_size)

    @property
    def recomputes(self) -> bool:
        return self.is_lora if self.gradient_checkpointing is None else self.gradient_checkpointing


@dataclass(frozen=True, kw_only=True)
class Supervised(Options):
    optimiser: Literal["adamw", "muon"] = "adamw"
    """Muon takes the blocks' matrices, and leaves the rest to AdamW."""
    stale: Share | None = None
    """The share of workspaces whose upper bands earlier hops have not redrawn. 0.2 unless all schedules are dense."""
    wear: NonNegativeFloat | None = None
    """The most noise that earlier hops leave in a workspace. 0.15 for a start from the workspace, and else none."""


@dataclass(frozen=True, kw_only=True)
class Flow(Supervised):
    """Train the flow, by masked flow matching in cosine space."""

    start: Literal["workspace", "noise"] | None = None
    """Where a hop starts. This and the next settings default to the model's, and are written to the new one."""
    schedule: tuple[Schedule, ...] = ()
    """Each batch has one of these schedules."""
    flow_steps: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = ()
    """And one of these numbers of Euler steps."""
    guidance: Annotated[float, Field(ge=0, le=100)] | None = None
    condition: Literal["guide", "trace"] | None = None
    detail: Annotated[tuple[Literal["low", "mid", "high"], ...], NotEmpty] = ("high",)
    """Each batch has one of these as its DETAIL."""
    path: Literal["rollout", "straight"] | None = None
    """Train on the guided sampler's own states, as is the default from the workspace, or on the straight path."""
    time: Literal["uniform", "logit-normal"] = "logit-normal"
    """How times on the straight path are drawn."""
    condition_dropout: Share = 0.1
    """The share of rows on the straight path that get the null text. A rollout trains both branches."""
    thin_wide_bands: bool = False
    """In a rollout, give a band of r times the lowest side 1 / r^2 of the rows, so that all steps cost about alike."""
    max_band_tokens: PositiveInt | None = None
    """A batch leaves closed the upper bands in which one of its pictures would have more tokens than this."""
    compile: bool = False
    """Compile the transformer's blocks with torch.compile, which takes minutes and pays back in a long run."""
    freeze_text_encoder: bool = False
    """Leave the text encoder as it is, as a LoRA always does."""


@dataclass(frozen=True, kw_only=True)
class Controller(Supervised):
    """Train the controller on the rows' thoughts."""

    batch_size: PositiveInt = 16
    """Rows in a step, for each process."""
    queries: Path | None = None
    """A file with a way to ask for a level's solution on each line. Half of the rows are asked in one of these."""
    new_tokens: tuple[Annotated[str, NotEmpty], ...] = ()
    """Texts to make single tokens, in the embedding's spare rows. Not for a LoRA."""
    drawn: Share = 0.0
    """The share of rows whose picture the model's own flow draws, from the row's `previous` one."""


@dataclass(frozen=True, kw_only=True)
class Grpo(Options):
    """Train the controller by GRPO, by default with the longest correct prefix of its plan as the reward."""

    style: Literal["hops", "detail", "whole"] = "whole"
    """How the expert thinks; see `specflow dataset --help`."""
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 64
    """Prompts in a step, for each process."""
    learning_rate: PositiveFloat = 1e-6
    reward: str | None = None
    """Your own, as `module:function`. It takes a reply and its row, and returns a number."""
    rollouts: Annotated[int, Field(ge=2)] = 4
    """Replies to each prompt."""
    kl: NonNegativeFloat = 0.01
    """The weight of the divergence from the starting model."""
    temperature: PositiveFloat = 1.0
