"""The frozen tower's features, saved by scoring and reused by training and generation, within a disk budget."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from visgain.cache import Entry
from visgain.models.transfer import HostCopy
from visgain.models.views import View, encode_views, prepare_for_encoding, prepare_view
from visgain.models.vlm import Vlm
from visgain.storage import FORMAT, replacing, spare_bytes, tree_bytes

LoadImage = Callable[[str], Image.Image]  # by its content key
Change = Callable[[torch.Tensor, str], torch.Tensor]  # of the processed pixels, given that key

WRITER_THREADS = 4
MAX_PENDING_WRITES = {"cpu": 0, "cuda": 128}  # on a GPU, writing must not hold up the thread that queues kernels


class Features:
    """Gives the view of each image by its content key."""

    def __init__(self, vlm: Vlm, budget_gb: float, sharers: int = 1) -> None:
        """`sharers` is the number of processes that fill the budget at once."""
        self.vlm = vlm
        self.entry = Entry("features", vlm.vision_fingerprint, vlm.name)
        self.folder, root = self.entry.folder, self.entry.folder.parent
        self.room = min(budget_gb * 1e9 - tree_bytes(root), spare_bytes(root)) / sharers if budget_gb else 0
        self.encoded = 0  # images that had to go through the tower
        self.writers = ThreadPoolExecutor(WRITER_THREADS)
        self.pending_writes: deque[Future[None]] = deque()

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def view(self, image: str, load_image: LoadImage, name: str = "", change: Change | None = None) -> View:
        """The features of an image with changed pixels are saved under the change's `name`."""
        if self.vlm.family is None:
            return prepare_view(self.vlm, load_image(image))
        key = f"{image}-{name}" if change else image
        with suppress(OSError, KeyError, safetensors.SafetensorError):  # not saved, or damaged
            saved = safetensors.torch.load(self.path(key).read_bytes())
            view = View(saved["token_ids"].numpy(), saved["layout"], features=saved["features"])
            if checksum(view) == saved["checksum"]:
                return view
        view = (prepare_view if change else prepare_for_encoding)(self.vlm, load_image(image))
        view.key = key
        if change and view.pixels is not None:
            view.pixels = change(view.pixels, image)
        return view

    def encode(self, views: Iterable[View]) -> None:
        distinct = list(dict.fromkeys(views))
        encode_views(self.vlm, distinct)
        for view in distinct:
            if view.key is not None:
                self.encoded += 1
                self.save(view.key, view)
                view.key = None

    def save(self, key: str, view: View) -> None:
        assert view.features is not None
        if view.features.nbytes > self.room:
            return
        self.room -= view.features.nbytes
        # A copy of the view without its device tensor, and with a layout that keeps no worker's buffer alive.
        description = View(view.token_ids, view.layout.clone())
        self.pending_writes.append(self.writers.submit(self.write, key, description, HostCopy(view.features)))
        self.flush(MAX_PENDING_WRITES[self.vlm.device.type])

    def flush(self, max_pending: int = 0) -> None:
        """Wait until at most `max_pending` writes are left, and raise the error of any that failed."""
        while len(self.pending_writes) > max_pending:
            self.pending_writes.popleft().result()

    def write(self, key: str, view: View, features: HostCopy) -> None:
        view.features = features.wait_for_result().contiguous()
        tensors: dict[str, Any] = {
            "features": view.features,
            "token_ids": torch.from_numpy(view.token_ids),
            "layout": view.layout,
            "checksum": torch.tensor(checksum(view)),
        }
        with replacing(self.path(key)) as draft:
            draft.write_bytes(safetensors.torch.save(tensors, {"visgain_format": str(FORMAT)}))


def checksum(view: View) -> int:
    assert view.features is not None
    rest = str((view.token_ids.tolist(), view.layout.tolist(), view.features.shape)).encode()
    return zlib.crc32(view.features.flatten().view(torch.uint8).numpy().data, zlib.crc32(rest))
