"""The SpecFlow loop on the stock networks: the oracle for whole episodes, and the peer for timing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from .files import Json, read_json
from .pictures import to_floats, to_picture
from .spectral import active_sides, dct, idct, pad
from .stock import (
    LanguageModel,
    Reply,
    Runtime,
    Transformer,
    Vae,
    grid_of,
    load_scheduler,
    pack,
    resize_to_area,
    scheduled_sigmas,
    unpack,
)
from .weights import UNIT

# The guided output of the network for a picture at a noise level. It points from the result towards the start.
Velocity = Callable[[torch.Tensor, float], torch.Tensor]

# The fields of specflow.json that would change a result, with the values at which they do not.
NOT_IMPLEMENTED: dict[str, Any] = {
    "mode": "specflow",
    "shift": None,
    "guidance_interval": None,
    "step_cache": None,
    "temperature": 0,
    "loras": [],
    "controller_loras": [],
    "task_loras": {},
    "resize": True,
    "picture_labels": True,
}


@dataclass(frozen=True)
class Settings:
    start: str
    schedule: str
    steps: int
    guidance: float
    condition: str
    condition_template: str
    block: int = 8
    bands: Sequence[int] = (2, 4, 8)
    max_hops: int = 200
    max_thought_tokens: int = 256
    # The rows of the template's system turn, which the transformer does not see.
    condition_skip: int = 0
    negative_prompt: str = ""
    # With an area, the text encoder also sees the view.
    encoder_area: int | None = None
    workspace_area: int | None = None
    view_area: int | None = None
    rescale: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.start == "noise" and self.schedule != "dense":
            raise ValueError("the reference starts from noise only with the dense schedule")

    @classmethod
    def of(cls, manifest: Json) -> Self:
        given = {field.name: manifest[field.name] for field in fields(cls) if field.name in manifest}
        picture = manifest.get("picture_template", "").replace("{number}", "1")
        return cls(**given | {"condition_template": given["condition_template"].replace("{pictures}", picture)})


@dataclass(frozen=True)
class Hop:
    workspace: torch.Tensor
    thought: Reply
    # What the flow drew after the thought, and the noise it started from.
    drawn: torch.Tensor | None = None
    noise: torch.Tensor | None = None


def hop_noise(shape: Sequence[int], seed: int, hop: int) -> torch.Tensor:
    return UNIT.sample(shape, f"noise {seed} {hop}")


def directives(thought: str) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in thought.split("\n"))


def plan_of(thoughts: Sequence[str]) -> list[str]:
    if (whole := directives(thoughts[-1]).get("ACTION_PLAN")) is not None:
        return whole.split()
    return [action for thought in thoughts for action in directives(thought).get("A_PREFIX", "").split()]


@dataclass(frozen=True)
class Model:
    settings: Settings
    controller: LanguageModel
    text_encoder: LanguageModel
    transformer: Transformer
    vae: Vae | None = None
    scheduler: Any = None

    @classmethod
    def load(cls, runtime: Runtime, folder: Path) -> Self:
        """Reads a specflow.json whose parts are folders, each language model with its own tokenizer."""
        manifest = read_json(folder / "specflow.json")
        if lacking := [name for name, plain in NOT_IMPLEMENTED.items() if manifest.get(name, plain) != plain]:
            raise ValueError(f"the reference does not implement {', '.join(lacking)} of {folder / 'specflow.json'}")
        settings, transformer = Settings.of(manifest), folder / manifest["transformer"]
        return cls(
            settings,
            LanguageModel(runtime, folder / manifest["controller"]),
            LanguageModel(runtime, folder / manifest["text_encoder"]),
            Transformer(runtime, transformer),
            Vae(runtime, folder / manifest["vae"]) if manifest.get("vae") else None,
            load_scheduler(transformer.parent / "scheduler") if settings.start == "noise" else None,
        )

    def hops(self, picture: Image.Image, query: str) -> Iterator[Hop]:
        settings, trace = self.settings, query + "\n"
        view = resize_to_area(picture, settings.workspace_area) if settings.workspace_area else picture
        workspace = self.encode(view)
        _, height, width = workspace.shape
        # The padding is added once and then redrawn with the rest.
        canvas = self.padded(workspace)
        for number in range(settings.max_hops):
            if number:
                view = self.decode(workspace)
            area = settings.view_area
            shown = resize_to_area(view, area) if area and view.width * view.height > area else view
            thought = self.controller.reply([trace, shown], settings.max_thought_tokens)
            trace += thought.text + "\n"
            told = directives(thought.text)
            if told.keys() & {"DONE", "ACTION_PLAN", "ANSWER"}:
                yield Hop(workspace, thought)
                return
            condition = trace if settings.condition == "trace" else told.get("GUIDE", "")
            canvas, noise = self.draw(canvas, workspace, view, condition, told.get("DETAIL", "").strip(), number)
            drawn = canvas[:, :height, :width]
            yield Hop(workspace, thought, drawn, noise)
            workspace = drawn

    def encode(self, picture: Image.Image) -> torch.Tensor:
        floats = to_floats(picture).to(self.transformer.runtime.device)
        return self.vae.encode(floats) if self.vae else floats

    def decode(self, workspace: torch.Tensor) -> Image.Image:
        return to_picture(self.vae.decode(workspace) if self.vae else workspace)

    def padded(self, workspace: torch.Tensor) -> torch.Tensor:
        settings = self.settings
        return workspace if settings.schedule == "dense" else pad(workspace, settings.block, settings.bands)

    def draw(
        self, canvas: torch.Tensor, workspace: torch.Tensor, view: Image.Image, condition: str, detail: str, hop: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The next canvas, and the noise that it started from."""
        if self.settings.start != "noise":
            return self.redraw(canvas, self.velocity(condition, view, []), detail), None
        noise = hop_noise(canvas.shape, self.settings.seed, hop).to(canvas)
        return self.draw_densely(noise, self.velocity(condition, view, [workspace])), noise

    def encode_condition(self, text: str, view: Image.Image) -> torch.Tensor:
        area = self.settings.encoder_area
        prompt = self.settings.condition_template.replace("{guide}", text)
        features = self.text_encoder.features(prompt, [resize_to_area(view, area)] if area else [])
        return features[self.settings.condition_skip :]

    def velocity(self, condition: str, view: Image.Image, references: Sequence[torch.Tensor]) -> Velocity:
        guidance = self.settings.guidance
        guide_text = self.encode_condition(condition, view)
        null_text = self.encode_condition(self.settings.negative_prompt, view) if guidance != 1 else None

        def guided(picture: torch.Tensor, sigma: float) -> torch.Tensor:
            pictures = [picture, *references]
            tokens, grids = torch.cat([pack(each) for each in pictures]), [grid_of(each) for each in pictures]
            output = conditional = self.transformer.predict(tokens, grids, guide_text, sigma)
            if null_text is not None:
                null = self.transformer.predict(tokens, grids, null_text, sigma)
                output = null + guidance * (conditional - null)
            if self.settings.rescale:
                output = output * conditional.norm(dim=1, keepdim=True) / output.norm(dim=1, keepdim=True)
            return unpack(output, grids[0])

        return guided

    def draw_densely(self, picture: torch.Tensor, velocity: Velocity) -> torch.Tensor:
        steps = self.settings.steps
        sigmas = [1 - step / steps for step in range(steps + 1)]
        if self.settings.start == "noise" and self.scheduler:
            sigmas = scheduled_sigmas(self.scheduler, len(pack(picture)), steps)
        for sigma, next_sigma in pairwise(sigmas):
            picture = picture + (next_sigma - sigma) * velocity(picture, sigma)
        return picture

    def redraw(self, canvas: torch.Tensor, velocity: Velocity, detail: str) -> torch.Tensor:
        settings = self.settings
        if settings.schedule == "dense":
            return self.draw_densely(canvas, velocity)
        coefficients = dct(canvas, settings.block)
        for step, side in enumerate(active_sides(settings.schedule, settings.bands, settings.steps, detail)):
            corner, shrink = coefficients[..., :side, :side], side / settings.block
            output = velocity(idct(corner) * shrink, 1 - step / settings.steps)
            corner -= dct(output, side) / (shrink * settings.steps)
        return idct(coefficients)
