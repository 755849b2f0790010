"""Images in WebDataset tars, each once, with a Parquet index of offsets for random access."""

import io
import tarfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

import polars as pl
from PIL import Image

from visgain.data.images import ImageFile, decode_image
from visgain.errors import Damaged
from visgain.storage import digest
from visgain.tables import scan_table, write_table

SHARD_BYTES = 1 << 30
INDEX = "index.parquet"
INDEX_SCHEMA = {
    "key": pl.String,
    "shard": pl.String,
    "offset": pl.Int64,
    "bytes": pl.Int64,
    "digest": pl.String,
    "width": pl.Int32,
    "height": pl.Int32,
}
IndexRow = tuple[str, str, int, int, str, int, int]


def add_member(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)  # no time or owner: same images, same bytes
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


class ShardWriter:
    def __init__(self, folder: Path, stored: Sequence[Any] = ()) -> None:
        """`stored` has the index's rows for images that the folder already holds. What follows them is cut off."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.rows: dict[str, IndexRow] = {row[0]: tuple(row) for row in stored}
        self.shards = len(names := {row[1] for row in stored})
        self.tar: tarfile.TarFile | None = None
        for path in folder.iterdir():
            if path.name not in names:
                path.unlink()
        if stored:
            _, name, offset, length, *_ = stored[-1]
            self.open_tar(name, offset + length + -length % tarfile.BLOCKSIZE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *more: object) -> None:
        self.close_tar()
        if not error:
            write_table(pl.DataFrame(list(self.rows.values()), INDEX_SCHEMA, orient="row"), self.folder / INDEX)

    def add(self, image: ImageFile) -> IndexRow | None:
        """None for an image that is already there."""
        if image.key in self.rows:
            return None
        if self.tar is None or self.tar.offset >= SHARD_BYTES:
            self.open_tar(f"{self.shards:05d}.tar", 0)
            self.shards += 1
        assert self.tar
        offset = self.tar.offset + tarfile.BLOCKSIZE  # a USTAR header is one block
        add_member(self.tar, f"{image.key}.{image.extension}", image.data)
        self.rows[image.key] = (image.key, self.name, offset, len(image.data), digest(image.data), *image.size)
        return self.rows[image.key]

    def open_tar(self, name: str, length: int) -> None:
        self.close_tar()
        self.name, self.file = name, (self.folder / name).open("ab")
        self.file.seek(self.file.truncate(length))
        self.tar = tarfile.TarFile(mode="w", fileobj=self.file, format=tarfile.USTAR_FORMAT)

    def close_tar(self) -> None:
        if self.tar:
            with self.file:
                self.tar.close()

    def flush(self) -> None:
        if self.tar:
            self.file.flush()


class Shards:
    """Reads by key. Safe on several threads."""

    def __init__(self, folder: Path, keys: pl.Series | None = None) -> None:
        """With `keys`, it knows only those, and holds no more of the index."""
        self.folder = folder
        index = scan_table(folder / INDEX)
        index = index if keys is None else index.filter(pl.col("key").is_in(keys.implode()))
        self.index = {key: rest for key, *rest in index.collect(engine="streaming").iter_rows()}
        self.carried: dict[str, bytes] = {}

    def carrying(self, keys: Iterable[str]) -> Self:
        """A copy that holds what it has of these images in memory, and knows no others."""
        some = copy(self)
        some.index = {key: self.index[key] for key in keys if key in self.index}
        some.carried = {key: self.read(key) for key in some.index}
        return some

    def size(self, key: str) -> tuple[int, int]:
        *_, width, height = self.index[key]
        return width, height

    def read(self, key: str) -> bytes:
        if key in self.carried:
            return self.carried[key]
        shard, offset, length, expected, *_ = self.index[key]
        data = b""
        with suppress(FileNotFoundError), (self.folder / shard).open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        if digest(data) != expected:
            raise Damaged(f"{self.folder / shard} is cut short or damaged: run the step that makes it again")
        return data

    def image(self, key: str) -> Image.Image:
        return decode_image(self.read(key))
