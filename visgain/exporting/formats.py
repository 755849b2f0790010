"""Each trainer's own format. A writer fills the folder that holds the image folder."""

import json
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from ruamel.yaml import YAML

from visgain.data.images import for_other_tools
from visgain.data.records import Turn, as_messages
from visgain.data.shards import add_member
from visgain.exporting import collator
from visgain.exporting.files import ImageFolder
from visgain.models.forward import Row
from visgain.storage import write_json_lines

SHARD_RECORDS = 2048
GROUP_RECORDS = 64  # in memory at once, with their images


@dataclass
class Example:
    record: dict[str, Any]
    row: Row

    @property
    def turns(self) -> list[Turn]:
        return self.record["turns"][: self.row.tokens.turns[-1] + 1]

    @property
    def images(self) -> list[str]:
        return self.record["images"][: self.row.tokens.images]

    def answers(self) -> list[dict[str, Any]]:
        tokens = self.row.tokens
        ids, active, before = tokens.answer_ids, np.isin(tokens.places, self.row.targets), tokens.stop_counts()[0]
        return [
            {"token_ids": ids[own].tolist(), "active": active[own].tolist(), "stops_before": int(before[own[0]])}
            for own in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(tokens.turns)) + 1)
        ]

    def for_collator(self) -> dict[str, Any]:
        """A stock collator would take columns named `messages` or `text`, and train without the masks."""
        return {
            "position": self.record["position"],
            "id": self.record["id"],
            "visgain_messages": as_messages(self.turns),
            "visgain_text": self.row.tokens.text,
            "answers": self.answers(),
        }


def shards_of[Item](items: Iterator[Item]) -> Iterator[tuple[int, Iterator[Item]]]:
    """Each must be used up before the next is asked for."""
    return ((number, chain([first], islice(items, SHARD_RECORDS - 1))) for number, first in enumerate(items))


def write_hf(examples: Iterator[Example], images: ImageFolder) -> None:
    from datasets import Features, Image, List, Value

    text, number = Value("string"), Value("int64")
    answer = {"token_ids": List(Value("int32")), "active": List(Value("bool")), "stops_before": number}
    message = {"role": text, "content": List({"type": text, "text": text})}
    columns = {"position": number, "id": text, "visgain_messages": List(message), "visgain_text": text}
    schema = Features({**columns, "answers": List(answer), "images": List(Image())}).arrow_schema
    folder = images.draft.parent

    def row(example: Example) -> dict[str, Any]:
        cells = [{"bytes": for_other_tools(images.shards.read(key))[0]} for key in example.images]
        return example.for_collator() | {"images": cells}

    (folder / "data").mkdir()
    for shard, own in shards_of(examples):
        with pyarrow.parquet.ParquetWriter(folder / "data" / f"train-{shard:05d}.parquet", schema) as writer:
            for group in batched(map(row, own), GROUP_RECORDS):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n---\n"
    (folder / "README.md").write_text(f"{card}Records selected by visgain. `collator.py` applies their token masks.\n")
    shutil.copyfile(collator.__file__, folder / "collator.py")


def write_webdataset(examples: Iterator[Example], images: ImageFolder) -> None:
    folder = images.draft.parent
    (folder / "data").mkdir()
    for shard, own in shards_of(examples):
        with tarfile.TarFile(folder / "data" / f"train-{shard:05d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for example in own:
                files = [for_other_tools(images.shards.read(key)) for key in example.images]
                members = {f"{number}.{extension}": data for number, (data, extension) in enumerate(files)}
                members["json"] = json.dumps(example.for_collator() | {"images": list(members)}).encode()
                for name, data in members.items():
                    add_member(tar, f"{example.record['position']:09d}.{name}", data)  # ids repeat, and have dots
    shutil.copyfile(collator.__file__, folder / "collator.py")


def write_swift(examples: Iterator[Example], images: ImageFolder) -> None:
    def row(example: Example) -> dict[str, Any]:
        answers = (
            {"token_ids": answer["token_ids"], "loss_scale": list(map(int, answer["active"]))}
            for answer in example.answers()
        )
        messages = [
            {"role": turn["role"], "content": next(answers) if turn["role"] == "assistant" else turn["text"]}
            for turn in example.turns
        ]
        return {"messages": messages, "images": list(map(images.path, example.images))}

    write_json_lines(images.draft.parent / "train.jsonl", map(row, examples))


def write_llamafactory(examples: Iterator[Example], images: ImageFolder) -> None:
    from datasets import Dataset, DatasetDict

    def row(example: Example) -> dict[str, Any]:
        ids, labels = example.row.tokens.ids, np.full(len(example.row.tokens.ids), collator.IGNORED)
        labels[example.row.targets] = example.row.labels
        paths = list(map(images.path, example.images))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels, "images": paths}

    numbers, names = pyarrow.list_(pyarrow.int32()), pyarrow.list_(pyarrow.string())
    schema = pyarrow.schema(
        dict.fromkeys(("input_ids", "attention_mask", "labels"), numbers)
        | dict.fromkeys(("images", "videos", "audios"), names)
    )
    folder = images.draft.parent
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        with pyarrow.ipc.new_stream(file.name, schema) as writer:
            for group in batched(map(row, examples), GROUP_RECORDS):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
        DatasetDict(train=Dataset.from_file(file.name)).save_to_disk(folder / "tokenized")
    arguments = {
        "dataset": "visgain",  # required, and then not read
        "tokenized_path": str(images.final.parent / "tokenized"),
        # Its own resizing would change the number of image tokens.
        "image_min_pixels": 1,
        "image_max_pixels": 1 << 30,
    }
    YAML().dump(arguments, folder / "data.yaml")


WRITERS: dict[str, Callable[[Iterator[Example], ImageFolder], None]] = {
    "hf": write_hf,
    "webdataset": write_webdataset,
    "swift": write_swift,
    "llamafactory": write_llamafactory,
}
