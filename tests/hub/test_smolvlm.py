"""The real SmolVLM-256M-Instruct."""

import json

import numpy as np
from PIL import Image
from skimage import data as photographs

import visgain
from tests.messy import assert_messy_results
from tests.parity import assert_matches_plain
from tests.plain import Plain
from tests.samples import SHARED, needs_shared, read_lines, record, rows, values, write_json
from tests.tiny import ONE_TILE
from visgain.settings import ModelSettings

SMOLVLM = ModelSettings().name


def test_gains_match_two_plain_passes_and_find_the_wrong_answer(score, images):
    Image.fromarray(photographs.chelsea()).save(images / "cat.png")
    question = "What animal is this?"
    records = [
        record("cat.png", question, "A tabby cat.", "How many?", "1"),
        record("cat.png", question, "A brown horse."),
    ]
    run = score(records, model=SMOLVLM)
    assert_matches_plain(run, Plain(SMOLVLM))
    right, wrong = rows(run.scores)
    assert right["vig"] > 0 > wrong["vig"]


@needs_shared
def test_gains_agree_with_the_baselines(tmp_path):
    records = json.loads((SHARED / "baseline" / "mix64.json").read_text())[:8]
    expected = [
        json.loads(line) for line in (SHARED / "baseline" / "mix64.expected.jsonl").read_text().splitlines()[:8]
    ]
    data = write_json(tmp_path / "mix.json", records)
    visgain.score(data, SHARED / "coco" / "images", tmp_path / "run", settings={"model.device": "cpu"})
    scores = rows(tmp_path / "run" / "scores.parquet")
    assert [row["token_ids"] for row in scores] == [row["token_ids"] for row in expected]
    ours, theirs = (np.concatenate([row["gains"] for row in table]) for table in (scores, expected))
    assert np.abs(ours - theirs).mean() <= 0.03


def test_answers_equal_those_of_a_plain_generate_loop(tmp_path, images):
    cat = Image.fromarray(photographs.chelsea())
    cat.save(images / "cat.png")
    asked = [("Is there a cat in the image?", "yes"), ("Is there a bus in the image?", "no")]
    data = write_json(
        tmp_path / "q.json", [{"image": "cat.png", "text": text, "label": label} for text, label in asked]
    )
    result = visgain.eval(
        SMOLVLM,
        "pope",
        data,
        out=tmp_path / "out",
        settings={"model.device": "cpu", "model.image_options": ONE_TILE | {"size": {"longest_edge": 512}}},
    )
    assert values(result)["accuracy"] == 100
    plain = Plain(SMOLVLM)
    for row in read_lines(tmp_path / "out" / "pope.jsonl"):
        assert (
            row["text"]
            == plain.processor.decode(plain.answer(row["prompt"], cat, 128), skip_special_tokens=True).strip()
        )


@needs_shared
def test_messy_inputs_give_their_right_results(tmp_path, capsys):
    inputs = SHARED / "inputs"
    done = visgain.score(inputs / "messy.json", inputs / "images", tmp_path, model=SMOLVLM, max_rejected=1)
    assert "plain path" not in capsys.readouterr().err
    scores = assert_messy_results(tmp_path)
    assert scores[2]["vig"] > scores[1]["vig"]
    assert done["images_found_by_other_suffix"] == 1
    visgain.export(tmp_path, "llava", tmp_path / "all.json", arm="full")
    originals = json.loads((inputs / "messy.json").read_text(encoding="utf-8-sig"))
    assert json.loads((tmp_path / "all.json").read_text()) == [originals[position] for position in scores]
