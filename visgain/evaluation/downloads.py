"""Benchmarks from the hub, and the synonym lists and judge rubrics that their scorers use."""

import ast
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgain.errors import VisgainError
from visgain.hub import HUB_ID, hub_data_set
from visgain.storage import cache_folder, replacing

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Asset:
    repository: str
    commit: str
    path: str
    sha256: str
    variable: str = ""  # where the file is a Python script, the one that holds the asset. The script is never run
    other_name: str = ""

    @property
    def names(self) -> list[str]:
        return [name for name in (Path(self.path).name, self.other_name) if name]


def download_asset(asset: Asset) -> Path:
    import pooch

    url = f"{GITHUB}/{asset.repository}/{asset.commit}/{asset.path}"
    try:
        return Path(pooch.retrieve(url, asset.sha256, asset.names[0], cache_folder() / "assets" / asset.sha256))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "does not match the known hash" in str(error) else type(error).__name__
        raise VisgainError(
            f"can't download {url}: {cause}. Fetch it yourself, and name it or its folder with --assets, "
            "or its folder with grade.assets in params.yaml"
        ) from None


def assigned_literal(script: str, variable: str, origin: Path) -> Any:
    try:
        assignments = [
            node
            for node in ast.walk(ast.parse(script))
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
        ]
        return ast.literal_eval(min(assignments, key=lambda node: node.lineno).value)
    except SyntaxError, ValueError:
        raise VisgainError(f"{origin} is not the official script: it does not set `{variable}` to a constant") from None


def download_data(name: str, default: str, patterns: tuple[str, ...]) -> Path:
    """A folder in the hub's cache, named after the revision. No script of the data set runs."""
    from huggingface_hub import snapshot_download

    match = HUB_ID.fullmatch(default if name == "hub" else name)
    if not match:
        raise VisgainError(f"{name!r} names no hub data set: write hub, owner/name or owner/name@revision")
    with hub_data_set(match[0]):
        folder = snapshot_download(
            match["repo"], repo_type="dataset", revision=match["revision"], allow_patterns=list(patterns)
        )
    if not any(path for pattern in patterns for path in Path(folder).glob(pattern)):
        raise VisgainError(f"the hub data set {match[0]} has none of {', '.join(patterns)}")
    return Path(folder)


def copy_download(folder: Path, target: Path) -> dict[str, int]:
    with replacing(target) as draft:
        shutil.copytree(folder, draft, copy_function=shutil.copyfile)
    sizes = [path.stat().st_size for path in target.rglob("*") if path.is_file()]
    return {"files": len(sizes), "bytes": sum(sizes)}
