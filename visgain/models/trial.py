"""The check at start-up: a short record through the model as transformers runs it, and through the fast path."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from visgain.data.records import MARKER, Turn
from visgain.errors import VisgainError
from visgain.models.forward import NOT_FINITE, Row, token_losses
from visgain.models.views import encode_views, prepare_for_encoding, tokenize
from visgain.models.vlm import Vlm

TURNS = [
    Turn(role="user", text=f"{MARKER}What is this?"),
    Turn(role="assistant", text="A blurred pattern, green at the left."),
    Turn(role="user", text="And below?"),
    Turn(role="assistant", text="Red."),
]
PROBE_IMAGES = 4
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # in nats, on average; rounding alone stays well below


@torch.no_grad()
def fast_path_fault(vlm: Vlm, speed_up: Callable[[Vlm], None]) -> str | None:
    """Leaves the model sped up, whatever the verdict."""
    plain = losses(replace(vlm, family=None), [TURNS])
    if not plain.isfinite().all():
        raise VisgainError(NOT_FINITE)
    try:
        speed_up(vlm)
        causal_vlm = replace(vlm, dual_attention=False)  # the plain path has no dual attention to compare with
        # With a second conversation, so that a prefix is shared.
        fast = losses(causal_vlm, [TURNS, [TURNS[0], TURNS[3]]])[: len(plain)]
        difference = float((fast - plain).abs().mean())
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"the fast one failed with {type(error).__name__}: {str(error)[:200]}"
    return None if difference <= TOLERANCE[vlm.dtype] else f"the fast one's losses differ by {difference:.3g} nats"


def losses(vlm: Vlm, conversations: list[list[Turn]]) -> torch.Tensor:
    return token_losses(vlm, build_rows(vlm, [conversations]))


def build_probe_rows(vlm: Vlm) -> list[Row]:
    """Rows of a realistic total length, since the compiler tunes its kernels for the first shapes that it sees."""
    question = Turn(role="user", text=MARKER + " ".join(["What is this?"] * 50))
    answer = Turn(role="assistant", text=" ".join(["Red, green."] * 20))
    return build_rows(vlm, [[[question, answer], TURNS]] * PROBE_IMAGES)


def build_rows(vlm: Vlm, conversations_by_image: list[list[list[Turn]]]) -> list[Row]:
    # Not square, so that mixing rows and columns up would show, and wide, so that it makes few tiles.
    blocks = np.random.default_rng(0).integers(0, 256, (len(conversations_by_image), 3, 6, 3), np.uint8)
    views = [prepare_for_encoding(vlm, Image.fromarray(pixels).resize((240, 60))) for pixels in blocks]
    encode_views(vlm, views)
    unlimited = replace(vlm, max_length=1 << 30)
    rows = []
    for view, conversations in zip(views, conversations_by_image, strict=True):
        tokenized = (tokenize(unlimited, turns, [view]) for turns in conversations)
        rows += [Row(tokens, [view], tokens.places) for tokens in tokenized]
    return rows
