"""Pictures: test inputs, and conversion to and from the networks' floats."""

from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP")


def shapes_picture(size: tuple[int, int]) -> Image.Image:
    """Coloured shapes and thin lines over gradients: no two patches are alike, and edges test the resampling."""
    random = np.random.default_rng(size)
    across, down = np.meshgrid(*(np.linspace(0, 255, side) for side in size))
    picture = Image.fromarray(np.stack([across, down, 255 - across], axis=-1).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    shapes: list[Callable[..., None]] = [draw.ellipse, draw.rectangle, draw.line]
    for shape in shapes * 8:
        corner = random.uniform(-0.1, 0.9, 2)
        box = np.array([corner, corner + random.uniform(0.1, 0.4, 2)]) * size
        shape(box.round().flatten().tolist(), fill=tuple(random.integers(0, 256, 3).tolist()))
    return picture


def write_pictures(root: Path, sizes: dict[str, tuple[int, int]]) -> None:
    for name, size in sizes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shapes_picture(size).save(root / name, optimize=True)


def read_picture(file: Path | BytesIO) -> Image.Image:
    """As the engine reads it: upright, in 8 bits, and flattened onto white."""
    picture = ImageOps.exif_transpose(Image.open(file, formats=FORMATS))
    if picture.mode == "I;16":
        # Pillow's own conversion clips at 255.
        picture = Image.fromarray((np.array(picture) / 257).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def to_floats(picture: Image.Image) -> torch.Tensor:
    """[3, height, width] in [-1, 1]."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1


def to_picture(floats: torch.Tensor) -> Image.Image:
    return Image.fromarray(((floats.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy())
