"""Drive the real DVC and MLflow in a scratch workspace."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from ruamel.yaml import YAML

from visgain.settings import apply_changes

ARM_STAGES = ["select@vig", "mask@vig", "train@vig", "generate@vig"]
BENCHMARKS = ["pope", "chair", "mmhal", "mmbench"]
QUESTIONS = [f"questions@{name}" for name in BENCHMARKS]
STAGES = {"prepare@demo", "ingest", "blur", "score", *QUESTIONS, "generate_base", *ARM_STAGES, "grade", "report"}


def environment_of(workspace):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "MLFLOW_TRACKING"))}
    own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{own['PATH']}"
    own["VISGAIN_CACHE"] = str(workspace.parent / "cache")
    for role in ("AUTHOR", "COMMITTER"):
        own |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    return own


def call(workspace, *command, check=True, **environment):
    environment = environment_of(workspace) | environment
    done = subprocess.run(command, cwd=workspace, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert bool(done.returncode) != check, done.stdout.decode()
    return done.stdout.decode()


def repro(workspace, *targets, **environment):
    return stages_run(call(workspace, "dvc", "repro", *targets, **environment))


def stages_run(output):
    """Beside `watch`, which always runs."""
    return set(re.findall(r"Running stage '(.+)'", output)) - {"watch"}


def edit(workspace, changes):
    params = YAML().load(workspace / "params.yaml")
    apply_changes(params, changes)
    YAML().dump(params, workspace / "params.yaml")


def metrics(workspace, stage):
    return json.loads((workspace / "data" / "metrics" / f"{stage}.json").read_text())


def mlflow_client(workspace):
    from mlflow import MlflowClient  # conftest.py imports this module, and a GPU host may lack MLflow

    return MlflowClient(f"sqlite:///{workspace / 'mlflow.db'}")


def small_demo(model):
    small = {"prepare.demo.train_images": 4, "prepare.demo.eval_images": 2, "train.batch_size": 4}
    small |= {f"questions.{name}.max_new_tokens": 4 for name in BENCHMARKS}
    return {"model.name": str(model), **small, "arms": {"vig": {"keep": 0.7}}, "run_arms": ["vig"]}


def commit(workspace):
    call(workspace, "git", "add", "--all")
    call(workspace, "git", "commit", "--quiet", "--message", "Run")


def run_of(workspace, stage):
    return mlflow_client(workspace).get_run(metrics(workspace, stage)["mlflow_run"])


def parent_of(workspace, stage):
    return mlflow_client(workspace).get_run(run_of(workspace, stage).data.tags["mlflow.parentRunId"])


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result
