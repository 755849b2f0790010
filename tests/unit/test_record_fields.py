"""A record is understood or rejected, and never read in part."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.samples import png, record, rows, write_json
from visgain import VisgainError
from visgain.data.images import decode_image, large_image_lock
from visgain.data.records import parse_record
from visgain.data.shards import add_member


def make_chat(question="What?", answer="This.", user=None, assistant=None, **fields):
    turns = [{"role": "user", "content": question, **(user or {})}, {"role": "assistant", "content": answer}]
    turns[1] |= assistant or {}
    return {"messages": turns, **fields}


@pytest.mark.parametrize(
    "entry",
    [
        *(make_chat(**{name: "a.png"}) for name in ("image_path", "imgs", "img", "file_name")),
        make_chat(image=float("nan"), image_paths=["a.png"]),
        make_chat(user={"image": "a.png"}),
        make_chat("<image>\nWhat?", user={"images": ["a.png"]}),
        make_chat(image="a.png", user={"weight": 0, "train": False}, assistant={"weight": 1.0, "loss": None}),
        make_chat(image="a.png", label="cat", rejected=False, objects={"bbox": [[1, 2, 3, 4]]}, tools=[]),
    ],
)
def test_other_spellings_give_the_same_record(entry):
    assert parse_record(entry) == parse_record(record("a.png", "What?", "This."))


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_a_reasoning_field_equals_inline_reasoning(name):
    inline = make_chat(answer="<think>\nIt is round.\n</think>\n\nThis.")
    assert parse_record(make_chat(assistant={name: "It is round."})) == parse_record(inline)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (make_chat(imageUrl="https://host/1"), "the field 'imageUrl'"),
        (make_chat(images=[None]), "bad image field"),
        ({"texts": [{"user": "What?", "assistant": "This.", "loss": False}]}, "not meant for training"),
        (make_chat(image_id=139), "the field 'image_id'"),
        (make_chat(meta={"files": ["a/b.JPG"]}), "the field 'files'"),
        (make_chat(frame={"bytes": b"GIF8"}), "the field 'bytes'"),
        (make_chat(image="a.png", user={"screenshot": "b"}), "the field 'screenshot' in turn 1"),
        (make_chat("Picture 1: <img>a.png</img> What?"), "the tag <img>"),
        *(
            (make_chat(f"{marker} What?"), "in the text")
            for marker in ("<image 1>", "<|image_1|>", "<ImageHere>", "<img>")
        ),
        (make_chat('<img src="a.png"> What?'), "'<img' in the text"),
        (make_chat("![](a.png) What?"), "in the text"),
        (make_chat(assistant={"train": False}), "not meant for training: 'train'"),
        (make_chat(answer=[{"type": "text", "text": "A", "weight": 0}]), "not meant for training: 'weight'"),
        (make_chat(answer=[{"type": "text", "text": "A", "train": False}]), "not meant for training: 'train'"),
        (make_chat(assistant={"loss_scale": 2}), "loss weights are not supported"),
        (make_chat(assistant={"train_detail": [{"end_offset": 3}]}), "'train_detail'"),
        (make_chat(user={"train": True}), "loss weights are not supported"),
        (make_chat(label=False), "'label' is false"),
        (make_chat(rejected_response="That."), "preference data"),
        (make_chat(answer="<bbox>", objects={"bbox": [[1, 2, 3, 4]]}), "box placeholders"),
        (make_chat(thinking="Hm."), "reasoning outside a turn"),
        (make_chat(tools='[{"name": "zoom"}]'), "tool calls"),
        (make_chat(answer="word " * 4_000_000), "too long: 20,000,005 characters"),
    ],
)
def test_what_would_be_ignored_is_rejected(entry, message):
    with pytest.raises(VisgainError, match=message):
        parse_record(entry)


@pytest.mark.parametrize(
    "entry",
    [
        make_chat('Fix this: <div><img src="a.png"></div>', 'Use <img src="b.png">.'),
        make_chat("What does `<img>` do?"),
        make_chat("Rename a.png", "b.png"),
        make_chat(image=None, images=[], image_path="", has_image=False, photo={"bytes": None}, imagination="vivid"),
        make_chat(file_name="part-1.jsonl"),
    ],
)
def test_text_only_records_stay_text_only(entry):
    assert parse_record(entry).images == []


def test_a_sample_with_an_unknown_media_file_is_not_text_only(ingested, tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        add_member(tar, "1.heic", b"pixels")
        add_member(tar, "1.json", write_json(tmp_path / "1.json", make_chat()).read_bytes())
    [row] = rows(ingested(data=tmp_path / "data.tar").unreadable)
    assert "1.heic" in row["reason"]


@pytest.mark.parametrize("name", ["more.jsonl.gz", "more.CSV", "part2/more.json", "linked/more.json"])
def test_no_data_file_in_a_directory_is_skipped(score, ingested, tmp_path, tmp_path_factory, name):
    (directory := tmp_path / "set" / "part2").mkdir(parents=True)
    (directory / "loop").symlink_to(directory.parent)
    (directory.parent / "linked").symlink_to(tmp_path_factory.mktemp("linked"))
    write_json(directory.parent / "train.json", [record("a.png", "?", "!")])
    score(out="set/run")
    assert ingested(data=directory.parent).done["records"] == 1
    (directory.parent / name).touch()
    with pytest.raises(VisgainError, match=f"would be skipped, {name}"):
        ingested(data=directory.parent)


@pytest.mark.parametrize("size", [(1, 10_000), (3_000_000, 1), (13_000, 13_000)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_extreme_image_is_rejected_before_it_is_decoded(ingested, images, size, monkeypatch):
    Image.new("1", size).save(images / "extreme.png")
    monkeypatch.setattr("visgain.data.images.checked_size", None)
    [row] = rows(ingested([record("extreme.png", "?", "!")]).unreadable)
    assert f"{size[0]} x {size[1]} exceeds" in row["reason"]


def test_only_one_thread_at_a_time_decodes_a_large_image(monkeypatch):
    is_locked = []
    monkeypatch.setattr("visgain.data.images.as_seen", lambda _: is_locked.append(large_image_lock.locked()))
    decode_image(png(0))
    monkeypatch.setattr("visgain.data.images.LARGE_PIXELS", 100)
    decode_image(png(0))
    assert is_locked == [False, True]


@pytest.mark.parametrize("multiplier", [1, 4, 16, 64, 257])
def test_grey_levels_in_a_16_bit_file_keep_their_brightness(multiplier):
    expected = np.asarray(Image.open(io.BytesIO(png(0))).convert("L"))
    Image.fromarray(expected.astype(np.uint16) * multiplier).save(file := io.BytesIO(), "PNG")
    assert (np.asarray(decode_image(file.getvalue()))[..., 0] == expected).all()
