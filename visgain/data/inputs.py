"""From what a user names as data (files, folders, a hub data set) to the entries that it holds."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow

from visgain.data.containers import arrow_rows, parquet_rows, tar_rows
from visgain.data.image_paths import ImageLocator, build_root_prefixes
from visgain.data.reading import read_entries, read_text
from visgain.errors import VisgainError, reachable, some_of
from visgain.hub import HUB_ID, copied_split, download_split, is_hub_name
from visgain.ownership import is_own_file, read_own_json
from visgain.run import TRAINING_LOG
from visgain.settings import IngestSettings
from visgain.storage import cache_folder

READERS = {
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
    ".tar": tar_rows,
    ".tar.gz": tar_rows,
    ".tgz": tar_rows,
    ".json": read_entries,
    ".jsonl": read_entries,
}
SHARD_NUMBER = re.compile(r"[-_]?\d{4,}(-of-\d+)?(?=\.(parquet|arrow|tar|tgz))")
DATA_FILE_NAME = re.compile(
    r"\.(jsonl?|ndjson|parquet|arrow|feather|tar|tgz|csv|tsv|xlsx)(\.(gz|zst|zstd|bz2|xz|zip))?$", re.IGNORECASE
)
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # as a source: the shards of one set share it
    locator: ImageLocator


def data_files(settings: IngestSettings) -> list[DataFile]:
    if settings.images and not reachable(settings.images).is_dir():
        raise VisgainError(f"the image folder {settings.images} does not exist")
    files = [file for named in settings.inputs for file in files_of(named, settings)]
    if len({file.path.absolute() for file in files}) < len(files):
        raise VisgainError(f"the data names a file twice: {some_of(settings.inputs)}")
    return files


def files_of(named: Path, settings: IngestSettings) -> list[DataFile]:
    folder = named
    if reachable(named).is_file():
        folder, paths = named.parent, [named]
    elif named.is_dir():
        paths = folder_files(named, settings)
    elif is_hub_name(str(named)) and HUB_ID.fullmatch(str(named)) and not reader_of(named):
        folder, paths = download_split(str(named), settings.subset, settings.split)
        locator = build_locator(folder, settings)
        return [DataFile(path, str(named), locator) for path in paths]
    else:
        raise VisgainError(f"the data file {named} does not exist")
    locator = build_locator(folder, settings)
    return [DataFile(path, SHARD_NUMBER.sub("", str(path)), locator) for path in paths]


def build_locator(data_directory: Path, settings: IngestSettings) -> ImageLocator:
    directory = settings.images or data_directory
    return ImageLocator(directory, build_root_prefixes([directory, data_directory, *settings.image_roots]))


def folder_files(folder: Path, settings: IngestSettings) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        if not (folder / settings.split).is_dir():
            raise VisgainError(f"{folder} has no split {settings.split!r}: name one in ingest.split")
        folder /= settings.split
    if (folder / "dataset_info.json").is_file() and (folder / "state.json").is_file():
        try:
            return [folder / file["filename"] for file in json.loads(read_text(folder / "state.json"))["_data_files"]]
        except ValueError, KeyError, TypeError:
            raise VisgainError(f"{folder / 'state.json'} is not as `save_to_disk` writes it") from None
    paths = sorted(path for path in folder.iterdir() if reader_of(path) and is_user_file(path))
    if not paths and (folder / "README.md").is_file():
        return copied_split(folder, settings.subset, settings.split)
    readable = set(paths)
    skipped = (path.relative_to(folder) for path in find_data_files(folder, settings.images) if path not in readable)
    if names := some_of(skipped):
        raise VisgainError(
            f"{folder} holds data files that would be skipped, {names}: "
            f"only {', '.join(READERS)} directly in a directory are read. Name the files to read"
        )
    if not paths:
        raise VisgainError(f"{folder} holds no data files ({', '.join(READERS)}), and is no saved data set")
    if len(paths) > len(held_out := [path.name for path in paths if HELD_OUT.search(path.name.lower())]) > 0:
        raise VisgainError(f"{folder} seems to hold test data too, in {some_of(held_out)}: name the files to read")
    return paths


def is_user_file(path: Path) -> bool:
    return not path.name.startswith(".") and not is_own_file(path)


def find_data_files(directory: Path, image_directory: Path | None) -> Iterator[Path]:
    """Yield all files below `directory` that may hold records, whether or not visgain can read their format."""
    excluded = {path.resolve() for path in (image_directory, cache_folder()) if path}
    for parent, subdirectories, names in directory.walk(follow_symlinks=True):
        excluded.add(parent.resolve())  # a symlink may lead back here
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX"))
            and (parent / name).resolve() not in excluded
            and not any(read_own_json(parent / name / marker) for marker in ("visgain.json", TRAINING_LOG))
        )
        yield from filter(is_user_file, (parent / name for name in sorted(filter(DATA_FILE_NAME.search, names))))


def reader_of(path: Path) -> Any:
    return next((reader for suffix, reader in READERS.items() if path.name.lower().endswith(suffix)), None)


def file_entries(path: Path) -> Iterator[Any]:
    try:
        yield from (reader_of(path) or read_entries)(path)
    except (pyarrow.ArrowException, tarfile.TarError, zlib.error, EOFError, ValueError, OSError) as error:
        raise VisgainError(f"{path} can't be read: {error}") from None
