import io
import json
import re
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data as photographs

from tests.samples import MIXED, essentials, picture, record, rows, write_json
from visgain import VisgainError
from visgain.data.blur import blur_to_png, blurred_from_png
from visgain.data.images import decode_image, read_image_file
from visgain.data.ingest import ingest
from visgain.data.reading import array_entries
from visgain.data.records import parse_record
from visgain.data.shards import Shards
from visgain.run import Run
from visgain.settings import IngestSettings

JSON = st.recursive(st.floats(allow_nan=False) | st.text('],"\\ a'), lambda inner: st.lists(inner, max_size=3))
LINES = [json.dumps(entry, ensure_ascii=False) for entry in MIXED]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
        "\ufeff\r\n" + json.dumps(MIXED, indent=2).replace("\n", "\r\n"),
        json.dumps(MIXED).replace('"human"', '"User"').replace('"gpt"', '"GPT"').replace('"2"', "2"),
    ],
    ids=["lines", "lines from Windows", "array from Windows", "other spellings"],
)
def test_files_as_people_save_them_give_the_same_records(ingested, text):
    assert essentials(ingested(text.encode())) == essentials(ingested(MIXED))


def test_each_distinct_image_is_stored_once_in_shards_that_webdataset_reads(ingested, images, monkeypatch):
    monkeypatch.setattr("visgain.data.shards.SHARD_BYTES", 1)
    (images / "copy v1.5.png").write_bytes((images / "a.png").read_bytes())
    run = ingested([*MIXED, record("copy v1.5.png", "What?", "This.")])
    tars = sorted(map(str, run.images.glob("*.tar")))
    samples = {sample["__key__"]: sample["png"] for sample in webdataset.WebDataset(tars, shardshuffle=False)}
    assert len(tars) == run.done["images"] == 3
    assert sorted(samples.values()) == sorted((images / f"{name}.png").read_bytes() for name in "abc")
    assert all(Shards(run.images).read(key) == data for key, data in samples.items())


def test_the_original_entry_is_kept(ingested):
    entry = record("a.png", "What?", "This.", source={"weight": 0.25, "big": 10**30})
    assert json.loads(rows(ingested([entry]).records)[0]["entry"]) == entry


BAD = {
    "not a record": "text",
    "no conversation": {"image": "a.png", "messages": []},
    "unsupported content": {"messages": [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]},
    "tool calls are not supported": {"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]},
    "an answer is not meant for training": {"messages": [{"role": "assistant", "content": "No.", "loss": False}]},
    "remote image": record("https://127.0.0.1:9/a.png", "What?", "This."),
    "too many images": record(["a.png"] * 257, "What?", "This."),
    "nested too deeply": record("a.png", "What?", "This.", more=json.loads("[" * 100 + "]" * 100)),
    "no answer": record("a.png", "What?"),
    "empty answer": record("a.png", "What?", " "),
    "bad turn": record("a.png", "What?", None),
    "unknown role": {"conversations": [{"from": "tool", "value": "x"}]},
    "turns out of order": {"conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "y"}]},
    "markers and images differ": record(None, "<image>\nWhat?", "This."),
    "image marker outside a question": record("a.png", "What?", "<image>"),
    "no answer follows the image": record("a.png", "Hello", "Hello.", "<image>"),
    "bad image field": record(5, "What?", "This."),
    "bad image path": record("x" * 5000, "What?", "This."),
    "video is not supported": record(None, "What?", "This.", video="a.mp4"),
    "missing image": record("absent.png", "What?", "This."),
    "unreadable image": record("half.jpg", "What?", "This."),
    "broken text": record("a.png", "What?", "\ud83d", id="\ud83d"),
}


@pytest.mark.parametrize("as_lines", [True, False])
def test_each_bad_record_is_rejected_with_its_reason(ingested, images, as_lines):
    picture(5, (200, 200)).save(images / "half.jpg")
    (images / "half.jpg").write_bytes((images / "half.jpg").read_bytes()[:1500])
    entries = [*BAD.values(), MIXED[0]]
    run = ingested("\n".join(map(json.dumps, entries)).encode() if as_lines else entries)
    assert [(row["position"], row["reason"].split(":")[0]) for row in rows(run.unreadable)] == list(enumerate(BAD))
    assert [row["position"] for row in rows(run.records)] == [len(BAD)]


@given(st.lists(JSON, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_reads_the_same_wherever_its_blocks_end(values, indent, block):
    with patch("visgain.data.reading.BLOCK", block):
        assert list(array_entries(io.StringIO(json.dumps(values, indent=indent)), "data.json")) == values


@pytest.mark.parametrize("text", ['["' + "x" * 500 + '"]', '"' + "x" * 500 + '"'], ids=["array", "lines"])
def test_a_record_past_the_size_limit_is_refused(ingested, monkeypatch, text):
    monkeypatch.setattr("visgain.data.reading.BLOCK", 16)
    monkeypatch.setattr("visgain.data.reading.MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(VisgainError, match="100 characters"):
        ingested(text.encode())


def test_a_broken_line_costs_only_its_own_record(ingested):
    run = ingested("\n".join([LINES[0], LINES[1][:20], LINES[2]]).encode())
    assert [row["position"] for row in rows(run.records)] == [0, 2]
    assert re.match(r"not JSON: line 2 of .*data\.json: .*character 20", rows(run.unreadable)[0]["reason"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(MIXED[:3]).encode()[:-30], "broken JSON after 2 whole records"),
        (json.dumps(MIXED).encode("utf-16"), "not UTF-8"),
        (json.dumps(MIXED[:2]).encode() * 2, "goes on after its list of 2 records"),
        (b"[\n{},\n{}\n{}]", "after 1 whole records: line 4, column 1: Expecting ',' or ']'"),
        (b"[" + b"{}," * 500_000 + b"{x}]", "line 1, column 1500003: Expecting property name"),
        (json.dumps({"data": MIXED}, indent=1).encode(), "an object over several lines"),
        pytest.param(b"[" * 100_000, "line 1, column 2: nested too deeply", id="deep"),
        (b"[]", "holds no records"),
        (b"", "holds no records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_an_error_and_costs_no_earlier_result(ingested, content, message):
    run = ingested(MIXED)
    with pytest.raises(VisgainError, match=message):
        ingested(content)
    assert len(rows(run.records)) == len(MIXED)


def test_the_limit_on_rejections_is_a_share_that_may_be_reached(ingested):
    assert ingested([MIXED[0]] * 19 + [BAD["missing image"]], 0.05).done["rejected"] == 1
    with pytest.raises(VisgainError, match=r"1 of 19 records(.|\n)*images/absent.png"):
        ingested([MIXED[0]] * 18 + [BAD["missing image"]], 0.05)


def test_a_wrong_image_folder_is_refused_without_reading_to_the_end(ingested):
    with pytest.raises(VisgainError, match=r"^1000 records were rejected .*images/absent.png"):
        ingested([BAD["missing image"]] * 3000, 0.05)


@pytest.mark.parametrize(
    ("name", "file_name", "is_found"),
    [
        ("x.jpg", "x.gif", True),
        ("x.jpg", "x.jpeg", True),
        ("ocr_vqa/images/1.jpg", "ocr_vqa/images/1.png", True),
        ("068483913X.jpg", "068483913X.png", True),
        ("B00AFIO4RQ.jpg", "B00AFIO4RQ.png", True),
        ("0001.jpg", "0001.png", False),
        ("0000000001.jpg", "0000000001.png", False),
        ("frame.001", "frame.jpg", False),
        ("x.png", "x.jpg", False),
    ],
)
def test_another_suffix_stands_in_only_where_it_is_the_same_image(ingested, images, name, file_name, is_found):
    (images / file_name).parent.mkdir(parents=True, exist_ok=True)
    picture(9).save(images / file_name)
    run = ingested([record(file_name, "What?", "This."), record(name, "What?", "This.")])
    assert len({row["key"] for row in rows(run.records)}) == 1
    assert (run.done["images_found_by_other_suffix"], run.done["rejected"]) == (is_found, not is_found)


def test_two_substitutes_are_ambiguous(ingested, images):
    for name in ("x.gif", "x.jpeg"):
        picture(9).save(images / name)
    [row] = rows(ingested([record("x.jpg", "?", "!")]).unreadable)
    assert "2 files differ from it only in suffix" in row["reason"]


@pytest.mark.parametrize(
    ("image", "question", "expected"),
    [
        ("a", "<image>\nWhat?", "<image>What?"),
        ("a", "What?\r\n<image>", "<image>What?"),
        ("a", "What?", "<image>What?"),
        (["a", "b"], "What?", "<image><image>What?"),
        (["a", "b"], "<image> <image>\nWhat?", "<image><image>What?"),
        (["a", "b"], "Is <image> like <image>?", "Is <image> like <image>?"),
    ],
)
def test_markers_are_placed_as_llava_trains_them(image, question, expected):
    turns = parse_record(record(image, question, "This.", "Unanswered?")).turns
    assert [turn["text"] for turn in turns] == [expected, "This."]


def test_images_decode_to_what_a_person_sees(tmp_path):
    def seen(image, name, **options):
        image.save(tmp_path / name, **options)
        file = read_image_file(tmp_path / name)
        assert file.size == decode_image(file.data).size
        return np.asarray(decode_image(file.data))

    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    assert (seen(upright.rotate(90, expand=True), "sideways.png", exif=exif) == np.asarray(upright)).all()
    assert seen(upright.rotate(90, expand=True), "sideways.jpg", exif=exif).shape == (44, 60, 3)
    grey = np.asarray(upright.convert("L"))
    assert (seen(Image.fromarray(grey.astype(np.uint16) * 257), "deep.png") == grey[..., None]).all()
    assert (seen(Image.new("RGBA", (4, 4)), "clear.png") == 255).all()
    assert np.abs(seen(upright.convert("CMYK"), "print.jpg", quality=95) - np.asarray(upright, int)).mean() < 3
    assert seen(upright, "gif.jpg", format="GIF").shape == (44, 60, 3)


def test_a_damaged_shard_is_named(ingested):
    run = ingested(MIXED[:1])
    tar = next(run.images.glob("*.tar"))
    tar.write_bytes(tar.read_bytes()[:600])
    with pytest.raises(VisgainError, match=r"00000\.tar is cut short or damaged"):
        Shards(run.images).read(rows(run.records)[0]["images"][0])


@pytest.mark.parametrize(
    ("size", "side"),
    [((499, 333), 101), ((500, 375), 201), ((799, 300), 201), ((800, 450), 301), ((2000, 300), 501), ((2048, 9), 501)],
)
def test_the_small_blur_is_close_to_the_papers_and_the_exact_one_equals_it(size, side):
    image = Image.fromarray(photographs.coffee()).resize(size)
    papers = cv2.GaussianBlur(np.asarray(image), (side, side), side - 1).astype(int)
    small, exact = (np.asarray(blurred_from_png(blur_to_png(image, exact), size)) for exact in (False, True))
    assert (exact == papers).all()
    assert np.abs(small - papers).mean() < 1


def test_a_download_that_failed_is_tried_again_by_the_next_ingest(tmp_path, images, serve):
    replies = iter([(404, b""), (200, (images / "a.png").read_bytes())])
    records = [record("b.png", "What?", "This."), record(f"{serve(lambda _: next(replies)).url}/a.png", "What?", "So.")]
    settings = IngestSettings(data=write_json(tmp_path / "data.json", records), images=images, fetch_images=True)
    with pytest.raises(VisgainError, match="download failed"):
        ingest(Run(tmp_path / "run"), settings)
    assert ingest(Run(tmp_path / "run"), settings)["records"] == 2
