"""Run the graph in dvc.yaml, with a task for each stage."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from prefect import get_run_logger, task
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.states import Completed, State

from flows import WORKSPACE
from visgain.errors import VisgainError, without_secrets
from visgain.graph import Stage, is_up_to_date, nearest_upstream, read_stages
from visgain.layout import PREFECT_HOME, RUN
from visgain.processes import guarded
from visgain.tracking import MLFLOW_UI, PIPELINE_NAME, PIPELINE_RUN
from visgain.tracking.parent import end_pipeline
from visgain.variants import Variant

# DVC has no other way of saying that a stage did no work.
STATES = {"didn't change, skipping": "Skipped", "is cached": "Cached"}
PROGRESS = re.compile(r"[\w-]+: (\d+)% \(")
CHATTER = re.compile(r"To track the|To enable auto|\t(git add|dvc config)|Use `dvc push`|> python -m|\w+ lock file")


def run_pipeline(changes: Mapping[str, Any], retries: int) -> dict[str, str]:
    """Run what is stale, in order, and return each stage's state."""
    variant = Variant(WORKSPACE, changes)
    runs: dict[str, State] = {}
    with turn(f"workspace-{variant.root.name}", "another run with the same settings"):
        variant.make()
        get_run_logger().info("Working in %s", variant.root)
        for name, value in variant.changed.items():
            get_run_logger().info("%s = %s", name, without_secrets(str(value)))
        status = "KILLED"
        try:
            for stage in (stages := read_stages(variant.root)).values():
                upstream = [runs[name] for name in nearest_upstream(stages, stage.name)]
                own = repro.with_options(retries=retries, task_run_name=stage.name)
                state = own(variant.root, stage, wait_for=upstream, return_state=True)
                status = "FAILED" if state.is_failed() else status
                state.result()  # raises if the stage failed
                runs[stage.name] = state
            status = "FINISHED"
        finally:
            links = end_pipeline(variant.root, run_key(), str(flow_run.name), list(runs), status)
        publish(variant.root, links)
    return {name: str(state.name) for name, state in runs.items()}


def run_key() -> str:
    return f"prefect-{flow_run.id}"


@task(name="stage", cache_policy=NO_CACHE)  # DVC decides what is stale
def repro(root: Path, stage: Stage) -> State:
    if is_up_to_date(root, stage.name):
        return Completed(name="Skipped", message="Its outputs are up to date.")
    # Two models might not fit the device. And after waiting, a stage that another run has just done is in the cache.
    loads_model = "visgain/models" in stage.deps
    with turn(*(("model", "another run's model") if loads_model else (stage.name, "this stage in another run"))):
        return Completed(name=run_dvc(root, stage.name))


def run_dvc(root: Path, stage: str) -> str:
    # DVC waits only 3 s for its lock after a stage, and would then leave the finished work unrecorded.
    arguments = ["dvc", "--wait-for-lock", "repro", "--single-item", stage]
    state, cause, bar = "Completed", "", None
    with guarded(arguments, root, {PIPELINE_RUN: run_key(), PIPELINE_NAME: str(flow_run.name)}) as dvc:
        for line in map(str.rstrip, dvc.stdout or []):
            if not line or CHATTER.match(line):
                continue
            is_error = line.lower().startswith("error: ")
            level = logging.ERROR if is_error else logging.WARNING if line.startswith("warning: ") else logging.INFO
            get_run_logger().log(level, "%s", line)
            cause = cause or line.partition(": ")[2] * is_error
            state = next((name for words, name in STATES.items() if f"'{stage}' {words}" in line), state)
            if done := PROGRESS.match(line):
                bar = bar or create_progress_artifact(0.0, description=stage)
                update_progress_artifact(bar, float(done[1]), f"{stage}: {line.partition(': ')[2]}")  # type: ignore[arg-type]
    if dvc.returncode:
        raise VisgainError(f"the stage {stage} failed: {cause or 'its log has the cause'}")
    return state


@contextmanager
def turn(name: str, holder: str) -> Iterator[None]:
    lock = FileLock(WORKSPACE / PREFECT_HOME / "locks" / name)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        get_run_logger().info("Waiting for %s", holder)
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        lock.release()


def publish(root: Path, links: Mapping[str, str]) -> None:
    results = (root / RUN.results).read_text(encoding="utf-8")
    get_run_logger().info("\n%s\nThe report is in %s", results, root / RUN.report)
    mlflow = os.environ.get(MLFLOW_UI)
    heading = " · ".join(f"[{label}]({mlflow}/{link})" for label, link in links.items() if mlflow)
    create_markdown_artifact(f"{heading}\n\n{results}", key="results", description="Arms against benchmarks")


def without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], VisgainError):
        record.exc_info = None
    return True


for logger in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(logger).addFilter(without_traceback)
