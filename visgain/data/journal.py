"""What an ingest has done so far, so that a stopped one goes on. It holds only while no input has changed."""

import json
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

from visgain.data.examine import Examination
from visgain.data.image_paths import file_state
from visgain.loops import map_ahead
from visgain.storage import FORMAT, code_fingerprint, fingerprint, remove, replacing


class Journal:
    """A part is a table of records, and a note of all else that examining them did. The note is written last."""

    def __init__(self, folder: Path, examination: Examination) -> None:
        self.folder, self.examination = folder, examination
        files = [(file.path.absolute(), file.name, file.locator, file_state(file.path)) for file in examination.files]
        self.key = fingerprint(Path.cwd(), files, examination.settings.fetch_images, code_fingerprint("data/*.py"))
        self.locators = {str(file.path): file.locator for file in examination.files}
        self.parts = self.rejections_noted = 0

    def table(self, part: int) -> Path:
        return self.folder / f"{part:06d}.parquet"

    def note(self, part: int) -> Path:
        return self.table(part).with_suffix(".json")

    def add_note(self, stored: list[Any], known: dict[str, Any]) -> None:
        """`stored` has the new rows of the shards' index, and `known` the image paths that were read."""
        examination = self.examination
        note = {
            "format": FORMAT,
            "key": self.key,
            "table_bytes": self.table(self.parts).stat().st_size,
            "counts": examination.counts,
            "rejected": examination.rejected[self.rejections_noted :],
            "states": examination.states,
            "known": known,
            "stored": stored,
        }
        with replacing(self.note(self.parts)) as draft:
            draft.write_text(json.dumps(note), encoding="ascii")
        self.parts, self.rejections_noted = self.parts + 1, len(examination.rejected)
        examination.states.clear()

    def resume(self, shards: Path) -> list[Any]:
        """Takes the examination past the parts that still hold, and gives their rows of the shards' index."""
        examination, stored = self.examination, []
        for note in self.notes_that_hold(shards):
            examination.counts = type(examination.counts)(note["counts"])
            examination.rejected += map(tuple, note["rejected"])
            examination.known.update((name, (key, renamed)) for name, (key, renamed) in note["known"].items())
            stored += note["stored"]
            self.parts += 1
        self.rejections_noted = len(examination.rejected)
        kept = {path(part) for part in range(self.parts) for path in (self.table, self.note)}
        for path in sorted(set(self.folder.glob("*")) - kept):
            remove(path)
        return stored

    def notes_that_hold(self, shards: Path) -> Iterator[dict[str, Any]]:
        while True:
            try:
                note = json.loads(self.note(self.parts).read_bytes())
                ends = {shard: offset + length for _, shard, offset, length, *_ in note["stored"]}
                whole = all((shards / shard).stat().st_size >= end for shard, end in ends.items())
                whole &= self.table(self.parts).stat().st_size == note["table_bytes"]
            except OSError, ValueError:
                return
            if not (whole and note["key"] == self.key):
                return
            if not all(map_ahead(self.are_unchanged, batched(note["states"], 64))):
                return
            if any(reason.startswith("image download failed") for *_, reason in note["rejected"]):
                return  # it may work now
            yield note

    def are_unchanged(self, states: Iterable[Any]) -> bool:
        return all(self.locators[data_path].get_image_state(name) == state for data_path, name, state in states)
