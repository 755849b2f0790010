"""What a benchmark may use while it grades: its protocol, its assets and the judge."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visgain.data.reading import read_text
from visgain.errors import NotGraded, VisgainError
from visgain.evaluation.downloads import Asset, assigned_literal, download_asset
from visgain.evaluation.judge import Judge


@dataclass
class Grading:
    protocol: str
    assets: Path | None  # the asset itself, or a folder to look in
    judge: Judge
    used: dict[str, Any] = field(default_factory=dict)  # goes into the result

    def local_asset(self, *names: str) -> Path | None:
        if self.assets is None or self.assets.is_file():
            return self.assets
        return next((self.assets / name for name in names if (self.assets / name).is_file()), None)

    def note(self, path: Path, pinned: str | None = None) -> Path:
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        self.used[path.name] = {"sha256": sha256, "pinned": pinned and sha256 == pinned}
        return path

    def asset(self, asset: Asset) -> Any:
        """The user's own copy where there is one. Only a download must have the pinned checksum."""
        path = self.note(self.local_asset(*asset.names) or download_asset(asset), asset.sha256)
        return assigned_literal(read_text(path), asset.variable, path) if path.suffix == ".py" else read_text(path)

    def rubric(self, asset: Asset) -> Any:
        self.judge.require()  # before a download that would be of no use
        return self.asset(asset)


def fill(rubric: str, *values: str) -> str:
    pieces = rubric.split("{}")
    if len(pieces) != len(values) + 1:
        raise VisgainError(f"the judge's rubric must have {len(values)} places marked {{}}, and has {len(pieces) - 1}")
    return "".join(piece + value for piece, value in zip(pieces, [*values, ""], strict=True))


def need_labels(labels: list[Any], remedy: str) -> None:
    if missing := sum(not label for label in labels):
        raise NotGraded(f"not graded: {missing:,} of the {len(labels):,} questions have no label; {remedy}")
