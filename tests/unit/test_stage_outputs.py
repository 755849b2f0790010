"""DVC deletes a stage's outputs, so none may be an input or hold a user's file."""

import tarfile

import pytest

import visgain
from tests.samples import files_in
from visgain import VisgainError
from visgain.settings import load_settings
from visgain.stage_outputs import check_stage_outputs, record_outputs
from visgain.workspace import upgrade_workspace


def test_init_refuses_a_source_that_is_a_stages_output(tmp_path):
    (source := tmp_path / "data" / "coco").mkdir(parents=True)
    (source / "a.jpg").write_text("mine")
    with pytest.raises(VisgainError, match="DVC would delete it as an output of prepare@coco"):
        visgain.init(tmp_path, recipe="coco", source=source)
    assert files_in(source) == {"a.jpg": b"mine"}
    assert not (tmp_path / "dvc.yaml").exists()


@pytest.mark.parametrize(
    "name", ["demo/a.json", "plots/a.png", "watched/a.txt", "run/results.md", "metrics/score.json"]
)
def test_init_refuses_a_user_file_among_the_outputs(tmp_path, name):
    (path := tmp_path / "data" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(VisgainError, match=f"{name} would be replaced"):
        visgain.init(tmp_path)


def test_a_stage_may_replace_what_it_has_written_and_nothing_more(tmp_path):
    visgain.init(tmp_path)
    settings = load_settings(tmp_path / "params.yaml")
    with record_outputs(tmp_path, "prepare@demo", ["data/demo"]):
        (tmp_path / "data/demo").mkdir(parents=True)
        (tmp_path / "data/demo/records.json").touch()
        check_stage_outputs(tmp_path, settings)  # as after a kill here
    check_stage_outputs(tmp_path, settings)
    (tmp_path / "data/demo/mine.json").touch()
    with pytest.raises(VisgainError, match=r"mine\.json would be replaced"):
        check_stage_outputs(tmp_path, settings)


def test_a_model_that_the_pipeline_did_not_train_is_not_its_output(score, tmp_path):
    visgain.train(score(out="data/run").root, settings={"model.device": "cpu"})
    with pytest.raises(VisgainError, match="a model that train@vig did not train"):
        visgain.init(tmp_path)


def test_a_trained_arm_can_not_be_the_model_that_it_starts_from(tmp_path):
    with pytest.raises(VisgainError, match="output of train@vig"):
        visgain.init(tmp_path, settings={"train.model": "data/run/models/vig"})


def test_an_upgrade_archives_edits_behind_a_symlink(tmp_path):
    visgain.init(workspace := tmp_path / "workspace")
    for name in ("dvc.yaml", "stages"):
        (workspace / name).symlink_to((workspace / name).rename(tmp_path / name))
    for name in ("dvc.yaml", "stages/score.py"):
        (workspace / name).write_text("# edited")
    with tarfile.open(upgrade_workspace(workspace)) as tar:
        assert [tar.extractfile(name).read() for name in ("dvc.yaml", "stages/score.py")] == [b"# edited"] * 2
