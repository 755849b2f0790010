"""Check each record and its images, in order, on threads. Ingest stores what this finds, and `check` only counts it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import batched, islice
from pathlib import PurePosixPath
from typing import Any

import polars as pl

from visgain.data.images import ImageFile
from visgain.data.inputs import DataFile, data_files, file_entries
from visgain.data.layouts import Picture
from visgain.data.originals import TOO_DEEP, original_json
from visgain.data.pictures import file_name, is_embedded, load_picture
from visgain.data.records import parse_record, record_id
from visgain.data.rejections import REJECTED_SCHEMA, check_rejected
from visgain.errors import BadRecord, VisgainError, some_of
from visgain.loops import map_ahead
from visgain.settings import IngestSettings
from visgain.storage import fingerprint

BATCH = 16  # records for a thread at a time: handing over costs as much as checking one
WRONG_FOLDER_AFTER = 1000  # rejections

Sample = list[tuple[DataFile, Any]] | None  # entries to take in place of all that the files hold
State = tuple[str, str, str | None]  # a data file, an image's name in it, and the image's state just before it was read


@dataclass
class Examined:
    position: int
    id: str
    row: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    new_images: list[ImageFile] = field(default_factory=list)
    addresses: dict[str, tuple[str, bool]] = field(default_factory=dict)
    renamed: bool = False
    states: list[State] = field(default_factory=list)


class Examination:
    def __init__(self, settings: IngestSettings, sample: Sample = None, keeps_states: bool = False) -> None:
        self.settings, self.sample, self.keeps_states = settings, sample, keeps_states
        self.files = data_files(settings)
        self.by_file = len({file.name for file in self.files}) > 1
        self.known: dict[str, tuple[str, bool]] = {}  # for each image path, its key and whether its suffix differs
        self.counts = Counter(records=0, text_only=0, images_found_by_other_suffix=0)
        self.rejected: list[tuple[int, str, str]] = []
        self.states: list[State] = []

    def accepted(self, mapper: Callable[..., Iterator[list[Examined]]] = map_ahead) -> Iterator[Examined]:
        """Each image comes in `new_images` with the first record that shows it, and perhaps again."""
        batches = batched(islice(enumerate(self.entries()), self.total, None), BATCH)
        for batch in mapper(lambda batch: [self.examine(position, *entry) for position, entry in batch], batches):
            for record in batch:
                self.states += record.states
                if record.reason:
                    self.reject(record)
                else:
                    self.counts["records"] += 1
                    self.counts["text_only"] += not record.row["images"]
                    self.counts["images_found_by_other_suffix"] += record.renamed
                    self.known.update(record.addresses)  # here, so that no race decides the order in the shards
                    yield record
        if not self.total:
            raise VisgainError(f"{some_of(self.settings.inputs)} holds no records")

    def entries(self) -> Iterator[tuple[DataFile, Any]]:
        if self.sample is not None:
            return iter(self.sample)
        return ((file, entry) for file in self.files for entry in file_entries(file.path))

    def reject(self, record: Examined) -> None:
        self.rejected.append((record.position, record.id, record.reason))
        no_image_yet = self.counts["records"] == self.counts["text_only"]
        mostly_rejected = len(self.rejected) >= max(WRONG_FOLDER_AFTER, self.counts["records"] // 10)
        if no_image_yet and mostly_rejected and self.settings.max_rejected < 1:
            raise VisgainError(
                f"{len(self.rejected)} records were rejected before any image could be read: check the image "
                f"folder, or go on with --max-rejected 1. The first was: {self.rejected[0][2]}"
            )

    @property
    def total(self) -> int:
        return self.counts["records"] + len(self.rejected)

    def rejections(self) -> pl.DataFrame:
        return pl.DataFrame(self.rejected, REJECTED_SCHEMA, orient="row")

    def examine(self, position: int, file: DataFile, entry: Any) -> Examined:
        """Runs on a worker thread."""
        states: list[State] = []
        examined = self.read_record(position, file, entry, states)
        examined.states = states
        return examined

    def read_record(self, position: int, file: DataFile, entry: Any, states: list[State]) -> Examined:
        found: dict[Picture, tuple[str, bool]] = {}
        new: list[ImageFile] = []
        try:
            record = parse_record(entry)
            for picture in dict.fromkeys(record.images):
                if known := self.known.get(address(file, picture)):
                    found[picture] = known
                else:
                    if self.keeps_states and (name := file_name(picture)) is not None:
                        states.append((str(file.path), name, file.locator.get_image_state(name)))
                    image, renamed = load_picture(picture, file.locator, self.settings.fetch_images)
                    found[picture] = image.key, renamed
                    new.append(image)
            original = original_json(entry, {item: key for item, (key, _) in found.items() if is_embedded(item)})
        except BadRecord as error:
            return Examined(position, record_id(entry), reason=str(error))
        except UnicodeEncodeError:
            return Examined(position, record_id(entry), reason="broken text: half of a surrogate pair")
        except RecursionError:
            return Examined(position, "", reason=TOO_DEEP)
        addresses = {name: known for item, known in found.items() if (name := address(file, item))}
        keys = [found[picture][0] for picture in record.images]
        row = {
            "position": position,
            "id": record.id,
            "key": fingerprint(record.turns, keys),
            "source": file.name if self.by_file else top_folder(file, record.images),
            "turns": record.turns,
            "images": keys,
            "entry": original,
        }
        return Examined(position, record.id, row, "", new, addresses, any(renamed for _, renamed in found.values()))


def address(file: DataFile, picture: Picture) -> str:
    return "" if is_embedded(picture) else f"{file.locator.directory}\0{picture!s}"


def top_folder(file: DataFile, pictures: list[Picture]) -> str:
    """Of the first image. Outside the image folder, the one that it lies in."""
    if not pictures or (name := file_name(pictures[0])) is None:
        return ""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute():
        if not path.is_relative_to(root := file.locator.directory.absolute()):
            return str(path.parent)
        path = path.relative_to(root)
    return path.parts[0] if len(path.parts) > 1 else ""


def try_first_image(settings: IngestSettings) -> None:
    """Fails in moments on a wrong file or folder, before a model takes minutes to load."""
    examination = Examination(settings)
    if not any(record.new_images for record in examination.accepted(map)):
        check_rejected(examination.rejections(), examination.total, settings.max_rejected)
