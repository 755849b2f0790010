"""Each export in the real trainer, installed apart. `make test-trainers` sets them up and runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import visgain
from tests.exported import expected_examples, labelled

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.trainers


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize(("trainer", "to"), [("trl", "hf"), ("swift", "swift"), ("llamafactory", "llamafactory")])
def test_the_trainers_labels_are_the_active_tokens(score_and_mask, tiny_model, tmp_path, trainer, to, family):
    model, out = tiny_model(family), tmp_path / "export"
    run = score_and_mask(model=model)
    count = visgain.export(run.root, to, out, model=model)["records"]
    python = TESTS.parent / ".venv-trainers" / trainer / "bin" / "python"
    command = [python, "-I", TESTS / "trainer_driver.py", trainer, model, out, family, str(count), "seen.json"]
    offline = {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    seen, expected = json.loads((tmp_path / "seen.json").read_text()), expected_examples(run, model)
    found = list(map(labelled, seen["labels"]))
    assert len(seen["losses"]) == 2
    if trainer == "swift":  # it writes the prompts and sizes the images itself, which moves the places
        assert sorted(list(labels.values()) for labels in found) == sorted(list(e.values()) for e in 2 * expected)
    else:
        assert sorted(list(labels.items()) for labels in found) == sorted(list(e.items()) for e in 2 * expected)
    if trainer == "trl":
        ours = visgain.train(run.root, settings={"model.device": "cpu"})["loss"]
        assert seen["losses"][:1] == pytest.approx(ours, rel=1e-3)
