"""What the engine would make of a row: its pictures' sizes, the controller's prompt and the flow's condition."""

import math
from dataclasses import dataclass

from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from PIL import Image

from ..files import read_json
from . import InputError
from .model_folder import Manifest, ModelFolder
from .rows import Role, Row

Size = tuple[int, int]
SIDE_MULTIPLE = 32


def fitted_size(size: Size, area: int) -> Size:
    width, height = calculate_dimensions(area, size[0] / size[1])
    return max(width, SIDE_MULTIPLE), max(height, SIDE_MULTIPLE)


def fit(picture: Image.Image, area: int) -> Image.Image:
    return picture.resize(fitted_size(picture.size, area), Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Framing:
    manifest: Manifest
    # The pixels along a token's side, if there is a VAE.
    token_pixels: int | None

    @classmethod
    def of(cls, model: ModelFolder, manifest: Manifest) -> "Framing":
        if manifest.vae is None:
            return cls(manifest, None)
        halvings = read_json(model.part("vae") / "config.json")["temperal_downsample"]
        return cls(manifest, 2 * 2 ** len(halvings))

    def enlarged_size(self, size: Size, row: Row) -> Size:
        """A level's tiles grow by a whole factor, so that they stay sharp."""
        area = self.manifest.workspace_area if row.task else None
        factor = max(1, math.isqrt((area or 0) // (size[0] * size[1])))
        return size[0] * factor, size[1] * factor

    def workspace_size(self, size: Size, row: Row) -> Size:
        size = self.enlarged_size(size, row)
        if self.manifest.resize and self.manifest.workspace_area:
            size = fitted_size(size, self.manifest.workspace_area)
        token = self.token_pixels or 1
        return max(1, size[0] // token) * token, max(1, size[1] // token) * token

    def workspace(self, row: Row, role: Role) -> Image.Image:
        picture = row.picture(role)
        enlarged = picture.resize(self.enlarged_size(picture.size, row), Image.Resampling.NEAREST)
        return enlarged.resize(self.workspace_size(picture.size, row), Image.Resampling.LANCZOS)

    def controller_view(self, workspace: Image.Image) -> Image.Image:
        area = self.manifest.view_area
        return fit(workspace, area) if area and workspace.width * workspace.height > area else workspace

    def encoder_view(self, workspace: Image.Image) -> Image.Image:
        area = self.manifest.encoder_area
        return fit(workspace, area) if area and self.manifest.resize else workspace

    def query(self, row: Row, wording: str | None = None) -> str:
        """`wording` is how a user might ask for a level's solution."""
        if row.query is None:
            raise InputError(f"{row.place}: the row needs a query")
        if row.task is None:
            return (self.manifest.question_prompt or "{question}").replace("{question}", row.query)
        own = self.manifest.prompts.get(row.task)
        if wording and own and self.manifest.pictures == "any":
            return f"{wording}\n{own}"
        return wording or own or row.query

    def controller_lines(self, row: Row, wording: str | None = None) -> list[str]:
        return [f"{line}\n" for line in [self.query(row, wording), *row.trace]]

    def controller_text(self, row: Row) -> str:
        return "".join(self.controller_lines(row))

    def condition(self, row: Row) -> str:
        if row.guide is None:
            return self.manifest.image_prompts.get(row.task or "") or row.query or ""
        if self.manifest.condition == "guide":
            return row.guide
        return f"{self.controller_text(row)}{row.thought or f'GUIDE:{row.guide}'}\n"
