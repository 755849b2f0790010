"""The same records in every layout and container."""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile

import datasets
import pytest
import webdataset

from tests.layouts import LLAVA, layouts
from tests.samples import MIXED, SHARED, essentials, needs_shared, parquet, record, rows, write_json, write_lines
from tests.servers import hub_of
from visgain import VisgainError
from visgain.data.records import parse_record


def test_every_layout_gives_the_same_record_also_mixed_in_one_file(ingested, images):
    entries = {"LLaVA": LLAVA, **layouts(images)}
    run = ingested(list(entries.values()))
    assert rows(run.unreadable) == []
    stored = dict(zip(entries, rows(run.records), strict=True))
    assert [turn["role"] for turn in stored["LLaVA"]["turns"]] == ["system", *["user", "assistant"] * 2]
    assert [name for name, row in stored.items() if row["key"] != stored["LLaVA"]["key"]] == []
    assert run.done["images"] == 2
    assert len(stored["OpenAI"]["entry"]) < 1000  # no second copy of an image


def test_a_prompt_and_its_completion():
    user, answer = {"role": "user", "content": "What?"}, {"role": "assistant", "content": "This."}
    expected = parse_record(record("a.png", "What?", "This."))
    assert parse_record({"prompt": [user], "completion": [answer], "image": "a.png"}) == expected
    assert parse_record({"prompt": "What?", "completion": "This.", "image": "a.png"}) == expected
    with pytest.raises(VisgainError, match="not meant for training"):
        parse_record({"prompt": [user, answer, user], "completion": [answer]})


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("inputs/formats/*/*.json")), ids=lambda path: path.name)
def test_other_tools_own_samples_are_read_whole(path):
    for entry in json.loads(path.read_text()):
        parsed, images = parse_record(entry), entry.get("image") or entry.get("images") or []
        assert len(parsed.turns) == len(entry.get("messages") or entry["conversations"]) + ("system_prompt" in entry)
        assert parsed.images == (images if isinstance(images, list) else [images])


def names_in(entry):
    return entry["image"] if isinstance(entry.get("image"), list) else list(filter(None, [entry.get("image")]))


@pytest.fixture
def data_set(images):
    """MIXED, with its images inside it."""
    table = {
        "id": [str(entry.get("id", "")) for entry in MIXED],
        "conversations": [entry["conversations"] for entry in MIXED],
        "images": [[{"bytes": (images / name).read_bytes(), "path": name} for name in names_in(e)] for e in MIXED],
    }
    return datasets.Dataset.from_dict(table).cast_column("images", datasets.List(datasets.Image()))


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def as_parquet(folder, data_set, images):
    data_set.to_parquet(folder / "all.parquet")
    return folder / "all.parquet"


def as_parquet_with_json_cells(folder, data_set, images):
    mixed = data_set.cast_column("conversations", datasets.List(datasets.Json()))
    return as_parquet(folder, mixed, images)


def as_saved_splits(folder, data_set, images):
    datasets.DatasetDict(test=data_set.select([0]), train=data_set).save_to_disk(folder, num_shards={"train": 3})
    return folder


def as_repository(folder, data_set, images):
    for name, part in {"test": [0], "train-00000-of-00002": range(4), "train-00001-of-00002": range(4, 9)}.items():
        data_set.select(part).to_parquet(folder / "data" / f"{name}.parquet")
    (folder / "README.md").write_text("A data set.")
    return folder


def as_webdataset(folder, data_set, images):
    with webdataset.ShardWriter(str(folder / "%06d.tar"), maxcount=4, verbose=0) as writer:
        for number, entry in enumerate(MIXED):
            files = {f"{place}.png": (images / name).read_bytes() for place, name in enumerate(names_in(entry))}
            own = {key: value for key, value in entry.items() if key != "image" or number % 2}
            writer.write({"__key__": f"part/{number}", "json": own, **files})
    return folder


def as_several_files(folder, data_set, images):
    data_set.select(range(6, 9)).to_parquet(folder / "c.parquet")
    return [write_json(folder / "b.json", MIXED[:3]), write_lines(folder / "a.txt", MIXED[3:6]), folder / "c.parquet"]


@pytest.mark.parametrize(
    "save", [as_parquet, as_parquet_with_json_cells, as_saved_splits, as_repository, as_webdataset, as_several_files]
)
def test_every_container_gives_the_same_records(ingested, tmp_path, data_set, images, save):
    expected = essentials(ingested(MIXED))
    (folder := tmp_path / "own").mkdir()
    run = ingested(data=save(folder, data_set, images))
    assert essentials(run) == expected
    assert len({row["source"] for row in rows(run.records)}) == (3 if save is as_several_files else 1)


def test_a_hub_data_set_gives_only_its_training_split(serve, tmp_path, data_set, images, ingested):
    folder = as_repository(tmp_path / "repository", data_set, images)
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    server = serve(hub_of("lab/mix", files))
    script = (
        "from visgain.data.ingest import ingest; from visgain.run import Run; from visgain import settings as s;"
        "ingest(Run('hub'), s.IngestSettings(data='lab/mix'))"
    )
    own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "hub cache")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | own, check=True)
    assert rows(tmp_path / "hub/ingest/records.parquet")[8]["key"] == rows(ingested(MIXED).records)[8]["key"]
    assert len(rows(tmp_path / "hub/ingest/records.parquet")) == len(MIXED)


def test_keys_with_dots_or_repeats_do_not_merge_and_nothing_is_unpickled(ingested, tmp_path, images):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    def sample(key, image):
        entry = json.dumps(record(None, "<image>What?", key)).encode()
        return [
            (f"{key}.png", (images / image).read_bytes()),
            (f"{key}.json", entry),
            (f"{key}.pyd", pickle.dumps(Trap())),
        ]

    keyed = [("v1.5_a", "a.png"), ("v1.5_b", "b.png"), ("7", "c.png"), ("7", "a.png"), ("../up", "b.png")]
    members = [member for pair in keyed for member in sample(*pair)] + [("._7.json", b"\0"), ("lone.png", b"x")]
    expected = essentials(ingested([record(image, "What?", key) for key, image in keyed]))
    run = ingested(data=write_tar(tmp_path / "keys.tar.gz", members))
    assert essentials(run) == expected
    assert [row["reason"][:15] for row in rows(run.unreadable)] == ["no conversation"]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kept_bytes", [0, 700, 1024, 1100])
@pytest.mark.parametrize("name", ["cut.tar", "cut.parquet"])
def test_a_file_that_is_cut_short_is_named(ingested, tmp_path, name, kept_bytes):
    whole = write_tar(tmp_path / "whole.tar", [(f"{n}.json", json.dumps(MIXED[2]).encode()) for n in range(3)])
    data = whole.read_bytes() if name == "cut.tar" else parquet([MIXED[0]] * 3)
    (tmp_path / name).write_bytes(data[:kept_bytes])
    with pytest.raises(VisgainError, match=f"{name} (can't be read|is cut short)"):
        ingested(data=tmp_path / name)


def test_a_folder_with_test_data_or_a_file_named_twice_is_refused(ingested, tmp_path):
    (folder := tmp_path / "own").mkdir()
    with pytest.raises(VisgainError, match="holds no data files"):
        ingested(data=folder)
    train, _ = (write_json(folder / f"{name}.json", MIXED) for name in ("latest", "my_test"))
    with pytest.raises(VisgainError, match=r"test data too, in my_test\.json:"):
        ingested(data=folder)
    with pytest.raises(VisgainError, match="names a file twice"):
        ingested(data=[train, train])


def test_the_source_is_the_images_top_folder_and_images_lie_beside_the_data_by_default(ingested, tmp_path, images):
    names = ["images/a.png", "images\\b.png", "./images/c.png", str(images / "a.png")]
    run = ingested([record(name, "What?", "This.") for name in names], images=None)
    assert [row["source"] for row in rows(run.records)] == ["images"] * 4


def test_urls_are_fetched_only_on_request_and_their_secrets_stay_out_of_reasons(ingested, serve, images):
    busy = iter([(503, b"")])
    replies = {"/a.png": (200, (images / "a.png").read_bytes()), "/page.png": (200, b"<html>")}
    server = serve(lambda request: next(busy, None) or replies.get(request.path.partition("?")[0], (404, b"")))
    base = server.url.replace("://", "://me:secret@")
    entries = [record(f"{base}/{name}.png?token=secret", "What?", "This.") for name in ("a", "gone", "page")]
    refused = rows(ingested(entries).unreadable)
    assert [row["reason"].partition(":")[0] for row in refused] == ["remote image"] * 3
    assert server.requests == []
    run = ingested(entries, fetch_images=True)
    fetched, failed = essentials(run), rows(run.unreadable)
    assert fetched == essentials(ingested([record("a.png", "What?", "This.")]))
    assert [row["reason"].partition(":")[0] for row in failed] == ["image download failed", "unreadable image"]
    assert "secret" not in str(refused + failed)


def test_an_image_past_the_limits_is_refused_before_it_is_decoded(ingested, images, monkeypatch, serve):
    (images / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    assert "exceeds limit" in rows(ingested([record("huge.ppm", "?", "!")]).unreadable)[0]["reason"]
    for module in ("images", "pictures"):
        monkeypatch.setattr(f"visgain.data.{module}.MAX_FILE_BYTES", 100)
    server = serve(lambda _: (200, bytes(101)))
    run = ingested([record(name, "?", "!") for name in ("a.png", server.url)], fetch_images=True)
    assert ["larger than" in row["reason"] for row in rows(run.unreadable)] == [True, True]
