"""`check` foretells `score`, and both give the troublesome records of the reference data their right results."""

import shutil

import pytest
from PIL import Image
from typer.testing import CliRunner

import visgain
from tests import tiny
from tests.messy import assert_messy_results
from tests.samples import MIXED, SHARED, needs_shared, record, rows, write_json
from visgain import VisgainError
from visgain.cli import app


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_check_needs_no_weights_and_finds_what_score_does(score, tiny_model, tmp_path, images, family):
    Image.new("RGB", (2048, 9), "red").save(images / "thin.png")
    Image.open(images / "a.png").save(images / "x.gif")
    long = "A red circle. " * 90
    bad = [record("thin.png", "?", "Red."), record("a.png", "?", long), record("a.png", "?", "<pad>"), {}]
    records = [*MIXED, *bad, record("x.jpg", "What?", "Red.", "More?", long)]
    settings = {"model.max_length": 400}
    run = score(records, tiny_model(family), max_rejected=1, settings=settings)
    weightless = shutil.copytree(tiny_model(family), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    out = tmp_path / "rejected.parquet"
    found = visgain.check(tmp_path / "records.json", images, model=weightless, out=out, settings=settings)
    assert rows(out) == rows(run.rejected)
    assert (found["to_score"], found["answer_tokens"]) == (run.done["scored"], run.done["tokens"])
    for name in ("text_only", "cut", "images_found_by_other_suffix"):
        assert found[name] == run.done[name] == 1
    assert not found["passed"]
    assert ("processor refuses the image: 2048 x 9" in rows(out)[0]["reason"]) == family.startswith("qwen")


@pytest.mark.parametrize("count", [3, 5000])
def test_a_wrong_image_folder_fails_before_the_model_is_looked_for(tmp_path, count):
    data = write_json(tmp_path / "data.json", [record(f"coco/{n}.jpg", "What?", "This.") for n in range(count)])
    with pytest.raises(VisgainError, match=f"missing image: {tmp_path}/coco/0.jpg"):
        visgain.score(data, tmp_path, tmp_path / "run", model="./absent")


@needs_shared
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_messy_inputs_give_their_right_results(tmp_path, tiny_model, family):
    inputs, run = SHARED / "inputs", tmp_path / "run"
    visgain.score(inputs / "messy.json", inputs / "images", run, model=tiny_model(family), max_rejected=1)
    assert_messy_results(run, thin_refused=family.startswith("qwen"), control_token=family in ("idefics3", "smolvlm"))


def test_check_fails_where_no_record_has_an_image(tmp_path, idefics3):
    data = write_json(tmp_path / "data.json", [record(None, "Hello", "Hello.")])
    assert not visgain.check(data, model=idefics3)["passed"]
    result = CliRunner().invoke(app, ["check", str(data), "--model", str(idefics3)])
    assert "no usable record has an image" in str(result.exception)
