"""From an image file of any common kind to 8-bit pixels of one shape."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from proxygen.store.records import Bytes, Shape

SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm"),
}
MAX_PIXELS = 80_000_000

# Listed because Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_QUARTER_TURNS = {5, 6, 7, 8}


class Unreadable(Exception):
    """Says what is wrong with an image; the caller knows its name."""


@contextmanager
def _opened(content: Path | bytes) -> Iterator[Image.Image]:
    too_large = Unreadable(f"it has over {MAX_PIXELS:,} pixels")
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Unreadable(f"it is none of {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise Unreadable(str(error)) from None


def measure(content: Path | bytes) -> Shape:
    """An image's shape once it is upright, from its header."""
    with warnings.catch_warnings(action="ignore"), _opened(content) as image:
        width, height = image.size
        # Pillow reports a TIFF's size as already turned.
        may_turn = width != height and image.format != "TIFF"
        if may_turn and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        return Shape(1 if Image.getmodebase(image.mode) == "L" else 3, height, width)


def decode(content: Path | bytes, shape: Shape) -> Bytes:
    with _opened(content) as image:
        # A JPEG decodes much faster at a fraction of its size. Keep detail to resample from.
        image.draft(None, (4 * max(shape[1:]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        opaque = _on_white(_eight_bit(image))
        return fit(opaque.convert("L" if shape.channels == 1 else "RGB"), shape)


def fit(image: Image.Image, shape: Shape) -> Bytes:
    """Resize to cover `shape`, and crop the centre."""
    if image.size != (shape.width, shape.height):
        image = ImageOps.fit(image, (shape.width, shape.height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(shape.height, shape.width, shape.channels)


def fit_all(pixels: Bytes, shape: Shape) -> Bytes:
    if pixels.shape[1:3] == shape[1:]:
        return pixels
    planes = pixels[..., 0] if shape.channels == 1 else pixels
    return np.stack([fit(Image.fromarray(plane), shape) for plane in planes])


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion clips to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise Unreadable("its range is ambiguous; save it with 8 or 16 bits a channel")
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    """What lies under a transparent pixel is arbitrary, so show what a viewer would."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
