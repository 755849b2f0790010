"""The paper's blur: a Gaussian kernel of side k and sigma k - 1, with k set by the image's width."""

import cv2
import numpy as np
from PIL import Image

from visgain.data.images import serialize_if_large
from visgain.settings import Reference

GREY = (128, 128, 128)
THIN = 64  # narrower images are cheap to blur as they are, and shrinking would lose their edges
SMALL_KERNEL = 25  # images are shrunk until the kernel is about this many pixels wide


def kernel_side(width: int) -> int:
    return 101 if width < 500 else 201 if width < 800 else 301 if width < 2000 else 501


def blur_to_png(image: Image.Image, exact: bool) -> bytes:
    """The blurred image, small unless `exact`. Lossless, because JPEG's artefacts move the gains."""
    pixels = np.asarray(image)
    side = kernel_side(image.width)
    full_size = exact or min(image.size) < THIN
    blurred = cv2.GaussianBlur(pixels, (side, side), side - 1) if full_size else blur_small(pixels, side)
    return cv2.imencode(".png", blurred, [cv2.IMWRITE_PNG_COMPRESSION, 3])[1].tobytes()


def blur_small(pixels: np.ndarray, side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    shrink = side // SMALL_KERNEL
    size = max(1, round(width / shrink)), max(1, round(height / shrink))
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    across, down = small_kernel(side, width / size[0]), small_kernel(side, height / size[1])
    # The full-size blur mirrors at the outermost pixel, which is the outer edge of a small one.
    blurred = cv2.sepFilter2D(small, -1, across, down, borderType=cv2.BORDER_REFLECT)
    return np.rint(blurred).astype(np.uint8)


def small_kernel(side: int, scale: float) -> np.ndarray:
    """The full kernel's weight within each small pixel. It is almost a box, so its exact ends matter."""
    weight_up_to = np.concatenate([[0], cv2.getGaussianKernel(side, side - 1).cumsum()])
    reach = int(np.ceil(side / 2 / scale))
    edges = (np.arange(-reach, reach + 2) - 0.5) * scale + side / 2
    return np.diff(np.interp(edges, np.arange(side + 1), weight_up_to)).astype(np.float32)


def blurred_from_png(data: bytes, size: tuple[int, int]) -> Image.Image:
    """At the real image's size, so that the processor gives both the same number of tokens."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    assert pixels is not None
    # Enlarged in 16 bits and rounded once: OpenCV's 8-bit path rounds down on the way.
    with serialize_if_large(size[0] * size[1]):
        enlarged = cv2.resize(pixels.astype(np.uint16) * 257, size, interpolation=cv2.INTER_LINEAR)
        return Image.fromarray(cv2.convertScaleAbs(enlarged, alpha=1 / 257))


def grey_image(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, GREY)


def make_reference(image: Image.Image, kind: Reference, exact: bool = False) -> Image.Image:
    return grey_image(image.size) if kind == "grey" else blurred_from_png(blur_to_png(image, exact), image.size)
