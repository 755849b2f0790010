"""What surrounds FP8 scoring. Its kernels need a GPU, and are tested in tests/gpu."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import visgain
from tests.samples import MIXED, rows
from visgain import VisgainError
from visgain.reporting.summaries import estimate_text

FLOAT8 = {"model.device": "cpu", "model.dtype": "float8"}


@pytest.mark.parametrize(("has_torchao", "message"), [(False, r"needs torchao.*\[fp8\]"), (True, "capability 8.9")])
def test_float8_is_refused_before_ingest(score, monkeypatch, tmp_path, has_torchao, message):
    monkeypatch.setattr("visgain.models.float8.find_spec", lambda name: has_torchao)
    with pytest.raises(VisgainError, match=message):
        score(out="run", settings=FLOAT8)
    assert not list(tmp_path.glob("run/**/*.tar"))


def test_estimate_reports_agreement_with_bfloat16(score, images, idefics3, monkeypatch, tmp_path):
    def round_weights(vlm):
        for weight in vlm.language_model.layers.parameters():
            weight.data = weight.to(torch.float8_e4m3fn).to(weight.dtype)

    monkeypatch.setattr("visgain.models.loading.check_float8_support", lambda device: None)
    monkeypatch.setattr("visgain.scoring.score.quantize_decoder", round_weights)
    records = [*MIXED[:2], *MIXED[3:7]]
    runs = [score(records, out=dtype, settings={"model.dtype": dtype}) for dtype in ("bfloat16", "float8")]
    assert runs[1].done["from_cache"] == 0
    expected_gains, gains = (np.concatenate([row["gains"] for row in rows(run.scores)]) for run in runs)
    estimate = visgain.estimate(tmp_path / "records.json", images, model=idefics3, settings=FLOAT8)
    expected = {
        "mean_gain_difference": np.abs(gains - expected_gains).mean(),
        "sign_change_fraction": np.mean((gains < 0) != (expected_gains < 0)),
        "rank_correlation": spearmanr(*([row["vig"] for row in rows(run.scores)] for run in runs)).statistic,
    }
    assert expected["mean_gain_difference"] > 0.01
    assert estimate["float8"] == pytest.approx(expected, rel=0.05)
    assert "FP8 against bfloat16" in estimate_text(estimate)
