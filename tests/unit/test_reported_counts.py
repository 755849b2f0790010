"""Counts and rates are true, or absent."""

from unittest.mock import Mock

from typer.testing import CliRunner

import visgain
from tests.parity import load_on_cpu
from tests.samples import MIXED, picture, record, write_json
from visgain.cli import app
from visgain.reporting.grades import result_text

CPU = {"model.device": "cpu"}


def test_images_trained_on_counts_the_kept_records_and_is_null_for_an_unknown_model(score, idefics3, images, tmp_path):
    picture(9).save(images / "d.png")
    data = write_json(
        tmp_path / "q.json", [{"image": f"{name}.png", "text": "A cup?", "label": "no"} for name in "abcd"]
    )

    def evaluate(model):
        return visgain.eval(model, "pope", data, out=tmp_path / "out", max_new_tokens=1, settings=CPU)

    assert evaluate(idefics3)["images_trained_on"] is None
    run = score([record(f"{name}.png", "What?", "Red.") for name in "abc"])
    visgain.select(run.root, keep=0.5)
    first = visgain.train(run.root, out=tmp_path / "first", settings=CPU)["path"]
    assert "questions/s" in result_text(result := evaluate(first))
    assert result["images_trained_on"] == 2
    assert "questions/s" not in result_text(evaluate(first))
    run = score([record("d.png", "What?", "Red.")], out="other")
    assert evaluate(visgain.train(run.root, model=first, settings=CPU)["path"])["images_trained_on"] == 3


def test_the_rate_leaves_out_cached_records(idefics3, images, tmp_path):
    def get_last_line(records):
        data = write_json(images / "data.json", records)
        arguments = ["score", data, "--out", tmp_path / "run", "--model", idefics3]
        return CliRunner().invoke(app, list(map(str, arguments))).stdout.splitlines()[-1]

    assert get_last_line(MIXED[:2]).startswith("2 records in")
    assert get_last_line(MIXED[:5]).startswith("2 records in")
    assert "records/s" not in get_last_line(MIXED[:5])


def test_a_transient_error_does_not_cost_the_fast_path_for_good(idefics3, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("visgain.models.loading.tune_for_cpu", Mock(side_effect=RuntimeError("CUDA error: busy")))
        assert load_on_cpu(idefics3).family is None
    assert load_on_cpu(idefics3).family is not None
