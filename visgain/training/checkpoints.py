"""Checkpoints, kept in the cache under all that decides the training, so that a stopped one goes on.

They are in PyTorch's distributed format: each rank writes its share, and any number of ranks can read them.
"""

import json
import math
import shutil
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from visgain.cache import Entry
from visgain.errors import VisgainError, causes, one_line
from visgain.folders import file_digest
from visgain.loops import map_ahead
from visgain.storage import FORMAT, cache_folder, remove, tree_bytes, write_json
from visgain.training.ranks import Ranks
from visgain.training.steps import Tuner

SEAL = "visgain.json"  # written last
MOST_TIME_SAVING = 0.05


class Checkpoints:
    """Every rank must make the same calls. The first one decides."""

    def __init__(self, folder: Path, minutes: float | None, tuner: Tuner) -> None:
        self.folder, self.tuner, self.ranks = folder, tuner, tuner.ranks
        self.seconds = math.inf if minutes is None else 60 * minutes
        self.due = time.monotonic() + self.seconds
        self.checkpoint_bytes = 3 * 4 * sum(weight.numel() for weight in tuner.weights.values())  # with Adam's moments

    def check_disk_space(self, model_parent: Path | None) -> None:
        """Raise VisgainError unless the checkpoints and the model fit. Only the first rank has a `model_parent`."""
        if message := self.ranks.from_first(model_parent and self.describe_shortage(model_parent)):
            raise VisgainError(message)

    def describe_shortage(self, model_parent: Path) -> str | None:
        vlm = self.tuner.vlm
        model_bytes = vlm.dtype.itemsize * sum(weight.numel() for weight in vlm.model.parameters())
        if model_bytes > (free_bytes := shutil.disk_usage(model_parent).free):
            return (
                f"the model needs {model_bytes / 1e9:.2f} GB, and {model_parent} has {free_bytes / 1e9:.2f} GB free: "
                "free some space, or name another directory with --out"
            )
        if self.seconds == math.inf or len(self.tuner.steps) == 1:
            return None
        # The last checkpoint stays until the next one, or the model, is complete.
        is_same_disk = model_parent.stat().st_dev == self.folder.stat().st_dev
        needed_bytes = self.checkpoint_bytes + max(self.checkpoint_bytes, model_bytes * is_same_disk)
        if needed_bytes > (free_bytes := shutil.disk_usage(self.folder).free + tree_bytes(self.folder)):
            return (
                f"checkpoints need {needed_bytes / 1e9:.2f} GB, and {cache_folder()} has {free_bytes / 1e9:.2f} GB "
                "free: free some space, move the cache with VISGAIN_CACHE, or set train.checkpoint_minutes to null"
            )
        return None

    def resume(self) -> None:
        """From the newest whole checkpoint, if there is one. The records that it had skipped and cut count again."""
        name = self.ranks.from_first(self.newest() if self.ranks.is_first else None)
        if name is None:
            return
        for weight in self.tuner.weights.values():
            moments = {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
            self.tuner.optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        self.transfer("load", self.folder / name)
        seal = json.loads((self.folder / name / SEAL).read_bytes())
        self.tuner.losses = seal["losses"]
        self.tuner.examples.lessons.add_seen([seal["seen"]])

    def newest(self) -> str | None:
        for path in sorted(self.folder.glob("checkpoint-*"), key=lambda path: -int(path.name.partition("-")[2])):
            with suppress(FileNotFoundError):  # it was never finished
                with suppress(ValueError):
                    if json.loads((path / SEAL).read_bytes())["digests"] == digests(path):
                        self.remove_all_but(path)
                        return path.name
                print(f"warning: the checkpoint {path} is damaged, and is not used", file=sys.stderr)
        self.remove_all_but(None)
        return None

    def after_step(self) -> None:
        tuner, began = self.tuner, time.monotonic()
        if len(tuner.losses) == len(tuner.steps) or not self.ranks.from_first(self.ranks.is_first and self.is_due()):
            return
        path = self.folder / f"checkpoint-{len(tuner.losses)}"
        self.transfer("save", path)
        lessons = tuner.examples.lessons
        lessons.add_seen(self.ranks.gather(lessons.seen()))
        if self.ranks.is_first:
            seal = {"format": FORMAT, "digests": digests(path), "losses": tuner.losses, "seen": lessons.seen()}
            write_json(path / SEAL, seal)
            self.remove_all_but(path)
        self.due = time.monotonic() + max(self.seconds, (time.monotonic() - began) / MOST_TIME_SAVING)

    def is_due(self) -> bool:
        if time.monotonic() < self.due:
            return False
        if self.checkpoint_bytes <= shutil.disk_usage(self.folder).free:
            return True
        print(
            f"warning: no checkpoint is saved, since {self.folder} now lacks room for "
            f"{self.checkpoint_bytes / 1e9:.1f} GB: free some space",
            file=sys.stderr,
        )
        self.due = time.monotonic() + self.seconds
        return False

    def transfer(self, direction: str, path: Path) -> None:
        """Saves or loads the tuned weights and the optimiser's state, in place."""
        from torch.distributed import checkpoint  # slow to import

        optimizer = self.tuner.optimizer
        state = {name: {"weight": own.detach(), **optimizer.state[own]} for name, own in self.tuner.weights.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                getattr(checkpoint, direction)(state, checkpoint_id=path, no_dist=self.ranks.count == 1)
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):  # Ctrl-C
                raise cause from None
            reason = one_line(next((link for link in causes(cause) if isinstance(link, OSError)), cause))
            raise VisgainError(f"can't {direction} a checkpoint in {self.folder}: {reason}") from None

    def remove_all_but(self, newest: Path | None) -> None:
        for path in set(self.folder.iterdir()) - {newest}:
            remove(path)


def digests(checkpoint: Path) -> dict[str, str | None]:
    paths = [path for path in checkpoint.iterdir() if path.name != SEAL]
    return dict(map_ahead(lambda path: (path.name, file_digest(str(path))), paths))


@contextmanager
def checkpoint_folder(key: str, about: str, ranks: Ranks) -> Iterator[Path]:
    """It is removed once the block has succeeded. A second training with the same key waits for the first."""
    if len(set(ranks.gather(key))) > 1:
        raise VisgainError("the ranks differ in their model, run, settings or versions: start them all alike")
    folder = cache_folder() / "checkpoints" / key
    with ExitStack() as held:
        mark = uuid.uuid4().hex
        if ranks.is_first:
            entry = held.enter_context(Entry("checkpoints", key, about, alone=True))
            (folder / mark).touch()
        if not all(ranks.gather((folder / ranks.from_first(mark)).exists())):
            raise VisgainError("the machines do not share a cache: set VISGAIN_CACHE to a folder that they all reach")
        yield folder
        if ranks.is_first:
            entry.delete()
