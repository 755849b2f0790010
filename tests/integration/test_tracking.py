"""What the real MLflow holds after the pipeline has run."""

import json
import socket
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from tests.workspaces import (
    STAGES,
    call,
    edit,
    metrics,
    mlflow_client,
    parent_of,
    repro,
    run_of,
)
from visgain.tables import read_facts
from visgain.tracking.store import Store


def locked(workspace, stage, path):
    return next(
        out["md5"] for out in YAML().load(workspace / "dvc.lock")["stages"][stage]["outs"] if out["path"] == path
    )


def test_every_stage_is_under_one_parent_that_has_the_settings_results_and_report(finished):
    client, parent = mlflow_client(finished), parent_of(finished, "report")
    children = client.search_runs(["1"], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert sorted(run.info.run_name for run in children) == sorted(STAGES)
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}
    assert run_of(finished, "select@vig").data.params["arms.vig.keep"] == parent.data.params["arms.vig.keep"] == "0.7"
    assert run_of(finished, "mask@vig").data.metrics["tokens_active"] == metrics(finished, "mask@vig")["tokens_active"]
    words = json.loads((finished / "data/run/grades.json").read_text())["arms"]["vig"]["chair"]["metrics"]["words"]
    for run in (parent, run_of(finished, "grade")):
        logged = [run.data.metrics[f"vig.chair.words{end}"] for end in ("_low", "", "_high")]
        assert logged == [words["low"], words["value"], words["high"]]
    for run in (parent, run_of(finished, "report")):
        assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_the_loss_curve_is_whole(finished):
    points = mlflow_client(finished).get_metric_history(run_of(finished, "train@vig").info.run_id, "loss")
    curve = json.loads((finished / "data/run/models/vig/training.json").read_text())["loss"]
    assert sorted((point.step, point.value) for point in points) == list(enumerate(curve, 1))


def test_a_stage_that_only_returns_its_losses_has_its_curve_too(workspace):
    stage = "from visgain.stage import run_stage\nrun_stage(lambda *_: {'loss': [3.0, 2.0]})"
    (workspace / "stages" / "select.py").write_text(stage + "\nopen('data/run/selections/vig.parquet', 'w')")
    assert repro(workspace, "--single-item", "select@vig") == {"select@vig"}
    points = mlflow_client(workspace).get_metric_history(run_of(workspace, "select@vig").info.run_id, "loss")
    assert sorted((point.step, point.value) for point in points) == [(1, 3), (2, 2)]


def test_a_result_leads_to_its_checkpoint_masks_scores_model_and_data(finished):
    client, graded = mlflow_client(finished), run_of(finished, "grade")
    generated, trained = (client.get_run(graded.data.tags[f"made_by.{name}.vig"]) for name in ("generate", "train"))
    [model] = client.search_logged_models(["1"])
    assert (model.name, model.source_run_id) == ("vig", trained.info.run_id)
    assert [used.model_id for used in generated.inputs.model_inputs] == [model.model_id]
    assert {each.key: each.value for each in model.metrics}["pope.f1"] == metrics(finished, "grade")["vig"]["pope"][
        "f1"
    ]
    assert model.params["arms.vig.keep"] == "0.7"
    assert model.tags["path"] == str(finished / "data/run/models/vig")
    assert model.tags["md5.masks"] == locked(finished, "mask@vig", "data/run/masks/vig.parquet")
    assert model.tags["md5.scores"] == locked(finished, "score", "data/run/scores.parquet")
    inputs = {entry.dataset.name: entry.dataset.digest for entry in generated.inputs.dataset_inputs}
    assert inputs["data/run/models/vig"] == locked(finished, "train@vig", "data/run/models/vig")
    revision = json.loads((finished / "data/watched/model.json").read_text())["revision"]
    for tags in (model.tags, graded.data.tags):
        assert tags["data_hash"] == read_facts(finished / "data/run/ingest/records.parquet")["records"]
        assert tags["scorer.revision"] == tags["base_model.revision"] == revision


def test_a_later_run_has_its_own_parent_and_links_what_it_skipped(finished, workspace):
    edit(workspace, {"report.examples": 1})
    assert repro(workspace) == {"report"}
    parent = parent_of(workspace, "report")
    assert parent.info.run_id != parent_of(finished, "report").info.run_id
    for stage in STAGES - {"report"}:
        assert parent.data.tags[f"made_by.{stage.replace('@', '.')}"] == metrics(finished, stage)["mlflow_run"]
    assert parent.data.tags["mlflow.note.content"].partition("Reused")[2].count("](#") == len(STAGES) - 1
    assert len(mlflow_client(workspace).search_runs(["1"], "tags.stage = 'score'")) == 1


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_server_that_is_down_costs_no_work_and_the_next_run_makes_up_for_it(workspace, listens):
    edit(workspace, {"grade.resamples": 50})
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        uri = f"http://user:hunter2@127.0.0.1:{server.getsockname()[1]}"
        output = call(workspace, "dvc", "repro", "grade", MLFLOW_TRACKING_URI=uri, MLFLOW_HTTP_REQUEST_TIMEOUT="1")
    assert "grade was not recorded in MLflow" in output
    assert "hunter2" not in output
    assert "grade" not in repro(workspace, "--force", "--single-item", "report") | repro(workspace)
    late = mlflow_client(workspace).get_run(run_of(workspace, "report").data.tags["made_by.grade"])
    assert late.data.params["grade.resamples"] == "50"
    assert late.data.metrics["vig.pope.f1"] == metrics(workspace, "grade")["vig"]["pope"]["f1"]


def test_stages_that_fail_or_are_killed_say_so(workspace):
    stage = "import os\nfrom visgain.stage import run_stage\nrun_stage(lambda *_: {})"
    for work in ("os.kill(os.getpid(), 9)", "open('absent')"):
        (workspace / "stages" / "report.py").write_text(stage.format(work))
        call(workspace, "dvc", "repro", check=False)
    client = mlflow_client(workspace)
    failed, killed, _ = client.search_runs(["1"], "tags.stage = 'report'")
    for run, status in ((failed, "FAILED"), (killed, "KILLED")):
        assert run.info.status == client.get_run(run.data.tags["mlflow.parentRunId"]).info.status == status


def test_processes_that_all_find_no_database_make_one_that_works(tmp_path):
    script = (
        "import mlflow, pathlib, sys; from visgain.tracking.store import Store;"
        "print(flush=True); sys.stdin.read(); Store(pathlib.Path()).create('run', {})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(Store(tmp_path).search("")) == 3


def test_a_later_grading_leaves_the_results_on_the_training_run_as_they_were(workspace):
    before = run_of(workspace, "train@vig")
    edit(workspace, {"grade.resamples": 3})
    assert repro(workspace, "grade") == {"grade"}
    client = mlflow_client(workspace)
    assert run_of(workspace, "train@vig").data.metrics == before.data.metrics
    assert len(client.get_metric_history(before.info.run_id, "pope.f1")) == 1
    [graded] = client.search_runs(["1"], "attributes.run_name = 'grade@vig'")
    assert graded.data.metrics["pope.f1"] == metrics(workspace, "grade")["vig"]["pope"]["f1"]
    assert (graded.data.tags["made_by.train.vig"], graded.data.params) == (before.info.run_id, before.data.params)
