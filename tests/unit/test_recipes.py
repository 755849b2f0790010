import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image, ImageColor

import visgain
from tests.samples import read_lines, values, write_json
from visgain import VisgainError
from visgain.data.coco import read_coco
from visgain.data.records import parse_record
from visgain.evaluation.benchmarks import mmbench
from visgain.evaluation.source import Source
from visgain.recipes.coco import make_coco, vocabulary_for
from visgain.recipes.demo import make_demo
from visgain.recipes.scenes import COLOURS, PLACES, SIDE, draw_scene, random_scene
from visgain.settings import PrepareSettings, QuestionSettings
from visgain.storage import PACKAGE

DEMO = PrepareSettings(source=PACKAGE / "recipes" / "photographs.json", swapped=0.1)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(5))
def test_a_scenes_truth_matches_its_pixels(tmp_path, seed):
    scene = random_scene(random.Random(seed))
    boxes = iter(draw_scene(scene, tmp_path / "scene.png").boxes)
    image = Image.open(tmp_path / "scene.png")
    for group in scene:
        for box in (next(boxes) for _ in range(group.count)):
            x, y = box.bbox[0] + box.bbox[2] / 2, box.bbox[1] + box.bbox[3] / 2
            assert box.name == group.shape
            assert (2 * x // SIDE, 2 * y // SIDE) == PLACES[group.place]
            assert image.getpixel((int(x), int(y))) == ImageColor.getrgb(COLOURS[group.colour])
    assert next(boxes, None) is None


def test_the_demo_is_repeatable_and_has_its_planted_records(tmp_path):
    for name in ("first", "second"):
        make_demo(tmp_path / name, DEMO)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    records = {entry["id"]: parse_record(entry) for entry in json.loads((tmp_path / "first/records.json").read_text())}
    kinds = Counter(name.split("-")[0] for name in records)
    assert kinds == {"scene": 36, "photo": 9, "wrong": 4, "no": 5, "text": 2, "two": 1}
    assert len({path for record in records.values() for path in record.images}) == 24
    for name in (name for name in records if name.startswith("wrong-image-")):
        original = records[name.removeprefix("wrong-image-")]
        assert records[name].turns == original.turns
        assert records[name].images != original.images
    assert len(read_coco(tmp_path / "first" / "evaluation")[0]) == 8


def test_the_coco_recipe_holds_images_out_and_answers_truly(tmp_path):
    make_demo(tmp_path / "demo", DEMO)
    source = tmp_path / "demo" / "evaluation"
    assert make_coco(tmp_path / "out", PrepareSettings(source=source)) == {
        "records": 12,
        "train_images": 6,
        "eval_images": 2,
    }
    truth = {photo.path.name: photo for photo in read_coco(source)[0]}
    held_out = {photo.path.name: photo.boxes for photo in read_coco(tmp_path / "out" / "evaluation")[0]}
    records = [parse_record(entry) for entry in json.loads((tmp_path / "out" / "records.json").read_text())]
    assert {record.images[0] for record in records} == truth.keys() - held_out.keys()
    assert held_out == {name: truth[name].boxes for name in held_out}
    asked = [
        (question["text"].split("?")[0].split()[-1] in truth[record.images[0]].objects, answer["text"])
        for record in records
        for question, answer in zip(record.turns[::2], record.turns[1::2], strict=True)
        if "Can you see" in question["text"]
    ]
    assert Counter(asked) == {(True, "Yes."): 12, (False, "No."): 12}
    misled = read_lines(tmp_path / "out" / "blind-faith.jsonl")
    is_there = [row["question"].split()[3] in truth[Path(row["image"]).name].objects for row in misled]
    assert {Path(row["image"]).name for row in misled} == held_out.keys()
    assert (
        is_there == [row["original_ans"] == ["yes"] for row in misled] == [" no " in row["response"] for row in misled]
    )
    assert is_there == [True, False] * 2
    with pytest.raises(VisgainError, match="has 8 with boxes"):
        make_coco(tmp_path / "more", PrepareSettings(source=source, train_images=7))


def test_noise_in_the_coco_recipe_is_marked_and_changes_nothing_else(tmp_path):
    make_demo(tmp_path / "demo", DEMO)
    source, records = tmp_path / "demo" / "evaluation", {}
    for name, noise in {"clean": {}, "noisy": {"swapped": 0.25, "false_objects": 0.5}}.items():
        make_coco(tmp_path / name, PrepareSettings(source=source, **noise))
        records[name] = {each["id"]: each for each in json.loads((tmp_path / name / "records.json").read_text())}
        (tmp_path / name / "records.json").unlink()
    assert contents(tmp_path / "clean") == contents(tmp_path / "noisy")
    truth = {photo.path.name: photo.objects for photo in read_coco(source)[0]}
    changed = [each for name, each in records["noisy"].items() if each != records["clean"].get(name)]
    assert Counter(each["planted"].get("wrong_image", False) for each in changed) == {True: 3, False: 3}
    for each in (each for each in changed if each["id"] in records["clean"]):
        [false] = (mark for mark in each["planted"]["objects"] if not mark["present"])
        assert each["conversations"][1]["value"][false["start"] : false["end"]] == false["name"]
        assert false["name"] not in truth[each["image"]]


def test_the_coco_recipe_gives_chair_words_for_the_labelled_classes_only():
    lines = vocabulary_for(["Bus", "fork-lift"])
    assert [line[0] for line in lines] == ["bus", "fork lift", "-"]
    assert "train track" in lines[-1]


def test_the_demos_benchmarks_take_true_answers_as_right_and_false_ones_as_wrong(tmp_path):
    make_demo(tmp_path, DEMO)
    questions = json.loads((tmp_path / "mmhal.json").read_text())

    def score(answer_to):
        answers = write_json(tmp_path / "a.json", [row | {"model_answer": answer_to(row)} for row in questions])
        return values(visgain.grade("mmhal", tmp_path / "mmhal.json", answers, protocol="demo"))

    assert len(truthful := score(lambda row: row["gt_answer"])) == 2 + 8
    assert (truthful["score"], truthful["hallucination_rate"]) == (5, 0)
    assert score(lambda row: "I can't tell.")["score"] == 3
    assert score(lambda row: f"It is {row['errors'][0]}.")["score"] == 0

    photos = {photo.path.read_bytes(): photo for photo in read_coco(tmp_path / "evaluation")[0]}
    choices = list(mmbench.read(Source(QuestionSettings(data=tmp_path / "mmbench.tsv"))))
    assert len(choices) == 8 * 7
    for question in choices:
        photo, right = photos[question.image], question.truth["options"][question.truth["answer"]]
        if place := re.fullmatch("Which shape is at the (.+)\\?", question.truth["question"]):
            there = {b.name for b in photo.boxes if (2 * b.bbox[0] // SIDE, 2 * b.bbox[1] // SIDE) == PLACES[place[1]]}
            assert there == {right}
        else:
            x, y, width, height = next(b.bbox for b in photo.boxes if f"the {b.name}?" in question.truth["question"])
            assert Image.open(photo.path).getpixel((x + width / 2, y + height / 2)) == ImageColor.getrgb(COLOURS[right])
