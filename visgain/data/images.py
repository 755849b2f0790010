"""Check image files and decode them to what a person sees: upright, 8-bit RGB, on white."""

import io
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from visgain.errors import BadRecord
from visgain.storage import digest

# Listed so that a file can't pick a decoder that runs another program, as EPS does.
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff")
MAX_FILE_BYTES = 512 << 20
TOO_LARGE = f"the file is larger than {MAX_FILE_BYTES >> 20} MB"
ORIENTATION = 0x0112
MAX_PIXELS = 1 << 26
LARGE_PIXELS = 1 << 24
large_image_lock = threading.Lock()
MAX_ASPECT_RATIO = 500  # processors scale the short side up to a few hundred pixels
GREY_BIT_DEPTHS = 8, 10, 12, 14, 16


@dataclass
class ImageFile:
    key: str  # the hash of the original image's bytes
    data: bytes
    extension: str
    size: tuple[int, int]  # width and height of the upright original


def serialize_if_large(pixel_count: int) -> AbstractContextManager[object]:
    """Decoding and resizing take some 20 bytes for each pixel, so only one thread at a time gets a large image."""
    return large_image_lock if pixel_count > LARGE_PIXELS else nullcontext()


def read_image_file(path: Path) -> ImageFile:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
        return read_image(path.read_bytes(), str(path))
    except (OSError, ValueError) as error:
        raise BadRecord(f"unreadable image: {path}: {error}") from None


def read_image(data: bytes, origin: str) -> ImageFile:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        check_dimensions(*image.size)
        extension = "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
        with serialize_if_large(image.width * image.height):
            size = checked_size(image)
    except Image.UnidentifiedImageError:
        raise BadRecord(f"unreadable image: {origin}: empty, or not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for damaged files
        raise BadRecord(f"unreadable image: {origin}: {error}") from None
    return ImageFile(digest(data), data, extension, size)


def check_dimensions(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"{width} x {height} exceeds the aspect ratio limit of {MAX_ASPECT_RATIO}")


def checked_size(image: Image.Image) -> tuple[int, int]:
    """Upright. All the data is decoded, since half a JPEG passes verify(); but a JPEG only at an eighth of its size."""
    width, height = image.size
    if not image.draft(None, (1, 1)):
        return as_seen(image).size
    sideways = image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
    as_seen(image)
    return (height, width) if sideways else (width, height)


def for_other_tools(data: bytes) -> tuple[bytes, str]:
    """A file and its extension. Trainers open it with a plain convert("RGB"), and must see what the scorer saw."""
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    as_it_is = image.mode in ("RGB", "L") and not image.has_transparency_data
    if image.format in ("JPEG", "PNG") and as_it_is and image.getexif().get(ORIENTATION, 1) == 1:
        return data, "jpg" if image.format == "JPEG" else "png"
    as_seen(image).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue(), "png"


def decode_image(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    with serialize_if_large(image.width * image.height):
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or (image.mode == "I" and (np.asarray(image) >> 16).any()):
        raise ValueError("32-bit pixels have no agreed range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):  # convert() would clip 16-bit grey to white
        image = Image.fromarray(scale_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def scale_to_8_bits(levels: np.ndarray) -> np.ndarray:
    """Cameras and scanners save 10 to 14 bits in 16-bit files, so the depth is the least that holds the maximum."""
    bit_count = int(levels.max()).bit_length()
    depth = next(depth for depth in GREY_BIT_DEPTHS if bit_count <= depth)
    return (np.rint(levels / np.float32(257)) if depth == 16 else levels >> (depth - 8)).astype(np.uint8)
