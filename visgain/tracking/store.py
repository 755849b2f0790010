"""The connection to MLflow, and the few ways in which visgain writes to it."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from visgain.errors import one_line, without_secrets
from visgain.layout import ARTIFACTS, DATABASE
from visgain.settings import flatten
from visgain.storage import replacing

EXPERIMENT = "visgain"
NOTE = "mlflow.note.content"
LONGEST_TEXT = 6000  # of a param; a tag may be a little longer
# By default MLflow waits many minutes for a server that is down or silent, while finished work is not yet saved.
IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Store:
    def __init__(self, workspace: Path) -> None:
        for name, value in {**IMPATIENCE, "MLFLOW_LOGGING_LEVEL": "WARNING"}.items():
            os.environ.setdefault(name, value)
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # the address may hold a password
        from mlflow import MlflowClient

        database = (workspace / DATABASE).resolve()  # a variant links to that of its workspace
        elsewhere = os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = elsewhere or sqlite_uri(database)
        with FileLock(f"{database}.lock"):  # two processes that create the database at once leave it unusable
            if not elsewhere and not database.exists():
                with replacing(database) as draft:  # and so does one that is stopped half way
                    MlflowClient(sqlite_uri(draft)).search_experiments()
            self.client: Any = MlflowClient(self.uri)
            found = self.client.get_experiment_by_name(EXPERIMENT)
            artifacts = None if elsewhere else (database.parent / ARTIFACTS).as_uri()
            self.experiment = found.experiment_id if found else self.client.create_experiment(EXPERIMENT, artifacts)

    def create(self, name: str, tags: Mapping[str, str]) -> str:
        return self.client.create_run(self.experiment, tags=tags, run_name=name).info.run_id

    def get(self, run_id: str) -> Any:
        """None for a run that was deleted, or that another database has."""
        return next(iter(self.search(f"attributes.run_id = '{run_id}'")), None)

    def search(self, condition: str) -> list[Any]:
        return self.client.search_runs([self.experiment], condition)

    def log(
        self,
        run_id: str,
        metrics: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        """`about` says which model and data set the metrics belong to."""
        from mlflow.entities import Metric, Param, RunTag

        numbers = {key: value for key, value in flatten(metrics or {}).items() if isinstance(value, int | float)}
        self.client.log_batch(
            run_id,
            [Metric(as_key(key), value, now(), 0, **about or {}) for key, value in numbers.items()],
            [Param(*item) for item in as_texts(params or {}).items()],
            [RunTag(*item) for item in as_texts(tags or {}).items()],
        )

    def log_inputs(self, run_id: str, digests: Mapping[str, str], role: str, models: Iterable[str] = ()) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput

        tags = [InputTag("mlflow.data.context", role)]
        datasets = [Dataset(name, digest, "local", json.dumps({"uri": name})) for name, digest in digests.items()]
        if datasets:
            inputs = [DatasetInput(dataset, tags) for dataset in datasets]
            self.client.log_inputs(run_id, inputs, list(map(LoggedModelInput, models)))

    def log_curve(self, run_id: str, key: str, points: Iterable[tuple[int, float]]) -> None:
        from mlflow.entities import Metric

        self.client.log_batch(run_id, [Metric(key, value, now(), step) for step, value in points])

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """For the calls that no client offers. MLflow also puts the address in the environment."""
        import mlflow

        before = os.environ.get("MLFLOW_TRACKING_URI")
        mlflow.set_tracking_uri(self.uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(before)  # type: ignore[arg-type]

    def link(self, *below: str) -> str:
        """To the runs, one of them or one of its pages, within the UI, which would otherwise open on traces."""
        return "/".join([f"#/experiments/{self.experiment}/runs", *below]) + "?workflowType=machine_learning"


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{path}"


def now() -> int:
    return int(time.time() * 1000)


def as_key(name: str) -> str:
    """MLflow refuses most signs, and among them the @ in a stage's name."""
    return re.sub(r"[^\w.-]", "_", name.replace("@", "."))


def as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {as_key(key): str(value) for key, value in flatten(values).items()}
    # A note is visgain's own text, whose links have queries.
    return {key: (text if key == NOTE else without_secrets(text))[:LONGEST_TEXT] for key, text in texts.items()}


@contextmanager
def only_warning(what: str) -> Iterator[None]:
    """Raised in a stage, an error would make DVC throw the finished work away."""
    try:
        yield
    except Exception as error:
        print(f"warning: {what} was not recorded in MLflow: {one_line(error, 300)}", file=sys.stderr)
