"""A run that commit 55740de wrote, with a tiny random model, opens whole."""

import json
import shutil
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import visgain
from tests.benchmark_files import pope_file
from tests.samples import files_in, rows
from tests.scored_runs import VIG_RULE
from visgain import VisgainError
from visgain.data.blur import blur_to_png
from visgain.data.images import decode_image
from visgain.data.shards import Shards
from visgain.run import Run
from visgain.tables import scan_table

STORED = Path(__file__).parents[1] / "data" / "format_1"
CPU = {"model.device": "cpu"}


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(STORED / "run", tmp_path / "run"))


def test_the_shards_hold_every_image_and_reference(run):
    images, references = Shards(run.images), Shards(run.blurred)
    assert sorted(map(images.read, images.index)) == sorted(files_in(STORED / "images").values())
    for key in images.index:
        expected = decode_image(blur_to_png(images.image(key), exact=False))
        assert references.image(key).tobytes() == expected.tobytes()


def test_the_masks_export_and_the_scores_select_as_they_did(run, tmp_path):
    visgain.export(run.root, "llava", tmp_path / "kept.json")
    assert json.loads((tmp_path / "kept.json").read_text()) == json.loads((STORED / "kept.json").read_text())
    assert (
        visgain.export(run.root, "hf", tmp_path / "hf", arm="by-source", model=run.model("vig"))["tokens_active"] > 21
    )
    visgain.select(run.root, settings=VIG_RULE)
    visgain.select(
        run.root, arm="by-source", source_field="source", keep=0.5, settings={"arms.by-source.records": "vig"}
    )
    for arm in ("vig", "by-source"):
        assert_frame_equal(scan_table(run.mask(arm)), scan_table(Run(STORED / "run").mask(arm)))


def test_scores_without_losses_take_the_default_rule_and_move_to_another_tokenizer(run, tiny_model, tmp_path):
    selected = visgain.select(run.root)
    assert (selected["tau"], selected["records_kept"] > 0) == (None, True)
    exported = visgain.export(run.root, "hf", tmp_path / "hf", model=tiny_model("gemma3"))
    assert exported["records"] == selected["records_kept"] + selected["text_only"]


def test_the_report_is_written_again_with_the_same_results(run):
    visgain.report(run.root)
    assert run.results.read_text() == (STORED / "run" / "results.md").read_text()
    assert "absent.png" in run.report.read_text()


def test_the_model_answers_trains_and_is_replaced_only_on_request(run, tmp_path):
    model = run.model("vig")
    result = visgain.eval(model, "pope", pope_file(tmp_path, 2), out=tmp_path / "out", max_new_tokens=2, settings=CPU)
    assert (result["generated"] > 0, result["images_trained_on"]) == (True, None)
    with pytest.raises(VisgainError, match="--overwrite"):
        visgain.train(run.root, model=model, settings=CPU)
    [stored_loss] = json.loads(run.training_log("vig").read_text())["loss"]
    [loss] = visgain.train(run.root, model=model, overwrite=True, settings=CPU)["loss"]
    assert stored_loss - 0.1 < loss < stored_loss  # the same batch, one small step later


def test_scoring_again_replaces_the_run_and_the_model_gives_the_gains_that_it_gave(run):
    visgain.score(STORED / "records.json", STORED / "images", run.root, model=run.model("vig"), max_rejected=0.5)
    expected = json.loads((STORED / "trained_model_gains.json").read_text())
    assert [row["gains"] for row in rows(run.scores)] == [pytest.approx(gains, abs=1e-3) for gains in expected]
