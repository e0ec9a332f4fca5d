"""Pictures on their way to the engine and back."""

import io
import os
from pathlib import Path

from PIL import Image, ImageOps

Picture = Image.Image | bytes | str | os.PathLike[str]
Pixels = tuple[int, int, bytes]

PNG_MODES = {"1", "L", "LA", "I;16", "P", "RGB", "RGBA"}


def png(image: Image.Image, compress_level: int = 0) -> bytes:
    file = io.BytesIO()
    (image if image.mode in PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=compress_level)
    return file.getvalue()


def as_file(picture: Picture) -> bytes | Path:
    """An image goes as a file too, so that its transparency and orientation are treated as a file's are."""
    if isinstance(picture, Image.Image):
        return png(ImageOps.exif_transpose(picture))
    return picture if isinstance(picture, bytes) else Path(picture)


def as_image(pixels: Pixels) -> Image.Image:
    width, height, rows = pixels
    return Image.frombytes("RGB", (width, height), rows)


def as_pixels(image: Image.Image) -> Pixels:
    return image.width, image.height, image.convert("RGB").tobytes()
