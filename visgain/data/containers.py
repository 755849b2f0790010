"""Stream the records of Parquet, Arrow and WebDataset files. Nothing in them is run or unpickled."""

import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow
import pyarrow.parquet

from visgain.data.images import MAX_FILE_BYTES, SUFFIXES
from visgain.data.reading import MAX_RECORD_CHARACTERS, parse_json
from visgain.errors import BadRecord, VisgainError

TABLE_ROWS = 64  # at a time, since they hold the images
TEXT_SUFFIXES = ".json", ".txt", ".cls"


def parquet_rows(path: Path) -> Iterator[Any]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(TABLE_ROWS):
            yield from batch_rows(batch)


def arrow_rows(path: Path) -> Iterator[Any]:
    """In the streaming format, which `save_to_disk` writes."""
    with path.open("rb") as file:
        for batch in pyarrow.ipc.open_stream(file):
            yield from batch_rows(batch)


def batch_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for column in batch.schema:
        if "arrow.json" in str(column.type):  # how `datasets` stores values of mixed types
            for row in rows:
                row[column.name] = decoded(row[column.name], column.type)
    return rows


def decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: decoded(item, kind[name].type) for name, item in value.items()}
    return json.loads(value) if value is not None and isinstance(kind, pyarrow.JsonType) else value


def tar_rows(path: Path) -> Iterator[Any]:
    sample: dict[str, bytes | None] = {}
    with tarfile.open(path, "r|*", bufsize=1 << 16) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            name = PurePosixPath(member.name)
            if not member.isfile() or name.name.startswith("."):
                continue
            if sample and not belongs(str(name), sample):
                yield as_entry(sample, path)
                sample = {}
            limit = MAX_RECORD_CHARACTERS if is_json(name.name) else MAX_FILE_BYTES if is_image(name.name) else -1
            file = tar.extractfile(member)
            sample[str(name)] = file.read() if file and member.size <= limit else None
        # tarfile takes a missing or damaged header for the end, which is really two empty blocks.
        if not tar.fileobj or tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise VisgainError(f"{path} is cut short or damaged")
    if sample:
        yield as_entry(sample, path)


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def is_image(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, ".avif", ".ppm"))


def belongs(name: str, sample: dict[str, Any]) -> bool:
    """WebDataset ends a key at the first dot, which would merge `v1.5_a.json` and `v1.5_b.json`."""
    first = PurePosixPath(next(iter(sample)))
    key = next(
        (held[: -len(".json")] for held in sample if is_json(held)), str(first.parent / first.name.partition(".")[0])
    )
    return name not in sample and name.startswith(f"{key}.")


def as_entry(sample: dict[str, bytes | None], path: Path) -> Any:
    """The sample's JSON, with the images that lie beside it in place of their names."""
    where = f"{next(iter(sample))} in {path}"
    wanted = {name: data for name, data in sample.items() if is_json(name) or is_image(name)}
    if None in wanted.values():
        return BadRecord(f"too large: a file of {where}")
    texts = [data for name, data in wanted.items() if is_json(name) and data is not None]
    if len(texts) != 1:
        return BadRecord(f"no conversation: {len(texts)} .json files for {where}")
    entry = parse_json(texts[0], where)
    images = {name: wanted[name] for name in sorted(filter(is_image, wanted), key=in_number_order)}
    media = [name for name in sample if not name.lower().endswith(TEXT_SUFFIXES)]
    if media and not images:
        return BadRecord(f"unsupported content: {media[0]} in {path} is not in a supported image format")
    if not isinstance(entry, dict) or not images:
        return entry
    field = "image" if entry.get("image") else "images"
    listed = entry.get(field) or list(images)
    names = listed if isinstance(listed, list) else [listed]
    found = [[data for held, data in images.items() if is_named(held, name)] for name in names]
    if all(len(matches) == 1 for matches in found):
        cells = [matches[0] for matches in found]
    elif len(names) == len(images):  # the paths that they had before they were packed
        cells = list(images.values())
    else:
        return BadRecord(f"markers and images differ: {where} names {len(names)} images and holds {len(images)}")
    return entry | {field: cells if isinstance(listed, list) else cells[0]}


def is_named(member: str, name: Any) -> bool:
    return isinstance(name, str) and f"/{member}".endswith((f"/{name}", f".{name}"))


def in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
