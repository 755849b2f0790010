"""The controlled study's world: what is planted in it, and that its parts can be aligned."""

import json
import random
from collections import Counter

import pytest
from PIL import ImageColor

import visgain
from tests.samples import files_in, rows
from visgain.data.coco import read_coco
from visgain.models.preprocessor import load_preprocessor
from visgain.recipes import habits
from visgain.recipes.biased_scenes import make_scenes
from visgain.recipes.conversations import Mention
from visgain.recipes.from_scratch import ASKED, END
from visgain.recipes.habits import COMPANION, NAMES, Thing, Writer, random_scene, shapes_in
from visgain.recipes.scenes import COLOURS, PLACES
from visgain.run import Run
from visgain.settings import ModelSettings, PrepareSettings

SMALL = PrepareSettings(train_images=8, eval_images=3, swapped=0.25, false_objects=0.5)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    make_scenes(folder := tmp_path_factory.mktemp("world") / "scenes", SMALL)
    return folder


@pytest.mark.parametrize("seed", range(5))
def test_a_scene_matches_its_pixels(seed):
    scene = random_scene(rng := random.Random(seed))
    image, boxes = habits.draw(scene, rng)
    assert [box.name for box in boxes] == shapes_in(scene)
    for thing, corner in zip(scene, PLACES.values(), strict=True):
        x, y = (offset * habits.SIDE // 2 for offset in corner)
        quarter = image.crop((x, y, x + habits.SIDE // 2, y + habits.SIDE // 2))
        colours = {colour for _, colour in quarter.getcolors()} - {(255, 255, 255)}
        assert colours == ({ImageColor.getrgb(COLOURS[thing.colour])} if thing else set())


@pytest.mark.parametrize("habit", [0, 0.4])
def test_the_writer_adds_only_companions_and_as_often_as_it_is_told(habit):
    writer, added, agreed = Writer(habit, random.Random(0)), Counter(), Counter()
    for shape in NAMES * 500:
        scene = [None, Thing(COMPANION[shape], "red"), None, None]
        first, *false = (piece for piece in writer.description(scene) if isinstance(piece, Mention))
        assert (first.name, first.present) == (COMPANION[shape], True)
        assert [(each.name, each.present) for each in false] in ([], [(shape, False)])
        added[shape] += len(false)
        asked, _, answer = writer.question(scene)
        agreed["present" if asked == first.name else "companion" if asked == shape else "other", answer] += 1
    assert added.total() / 4000 == pytest.approx(habit, abs=0.02)
    assert added[NAMES[-1]] / 500 == pytest.approx(habit * 15 / 8, abs=0.05)
    assert agreed["present", "No"] == agreed["other", "Yes"] == 0
    yes, no = agreed["companion", "Yes"], agreed["companion", "No"]
    assert yes / (yes + no) == pytest.approx(habit, abs=0.04)


def test_the_marks_point_at_the_names_and_no_image_is_in_two_parts(world):
    records = json.loads((world / "records.json").read_text())
    assert Counter(record.get("planted", {}).get("wrong_image", False) for record in records) == {False: 16, True: 4}
    marked = [(record, each) for record in records for each in record.get("planted", {}).get("objects", [])]
    assert {each["present"] for _, each in marked} == {True, False}
    for record, each in marked:
        assert record["conversations"][1]["value"][each["start"] : each["end"]] == each["name"]
    assert len({path.read_bytes() for path in world.rglob("*.png")}) == 8 + 8 + 3 + 3
    assert len(read_coco(world / "test")[0]) == 3
    clean = json.loads((world / "clean.json").read_text())
    assert Counter(record["image"] for record in clean) == dict.fromkeys({record["image"] for record in records}, 2)
    assert {each["present"] for record in clean for each in record.get("planted", {}).get("objects", [])} == {True}


def test_a_larger_test_split_leaves_all_that_is_trained_on_as_it_was(world, tmp_path):
    make_scenes(tmp_path / "more", SMALL.model_copy(update={"eval_images": 4}))
    before, after = files_in(world), files_in(tmp_path / "more")
    assert {name.split("/")[0] for name in after if after[name] != before.get(name)} == {"dev", "test"}


def test_the_parts_align_and_are_asked_as_they_were_pretrained(world, tmp_path):
    out, images = tmp_path / "aligned", world / "images"
    visgain.align(world / "tower", world / "language", out, data=world / "captions.json", images=images)
    visgain.score(world / "records.json", images, tmp_path / "run", model=out)
    assert len(rows(Run(tmp_path / "run").scores)) == 20
    turns = [{"role": "user", "text": "<image>Why?"}, {"role": "assistant", "text": "Yes"}]
    assert load_preprocessor(ModelSettings(name=str(out))).chat.render(turns) == f"<image>\nWhy?{ASKED}Yes{END}"
