"""The run of one stage, from its start to its end. No fault of MLflow's reaches the stage."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visgain.graph import Stage, upstream_of
from visgain.tracking import PIPELINE_RUN
from visgain.tracking.lineage import PARENT, Lineage
from visgain.tracking.parent import end_abandoned_runs, gather, host_tags, parent_run
from visgain.tracking.store import Store, only_warning

LIVE_SECONDS = 5


class Recorder:
    def __init__(self, stages: Mapping[str, Stage], name: str, params: Mapping[str, Any]) -> None:
        self.stages, self.name, self.params = stages, name, params
        self.run_id = ""
        self.losses: list[float] = []
        self.sent = 0
        self.send_at = float("inf")
        with only_warning(name):
            self.start()

    def start(self) -> None:
        # `dvc exp run --temp` works in a folder that it deletes, and names the real one here.
        self.store = Store(Path(os.environ.get("DVC_ROOT", ".")))
        end_abandoned_runs(self.store)
        self.lineage = Lineage(self.store, Path(), self.stages)
        self.upstream = self.lineage.finished(upstream_of(self.stages, self.name))
        self.parent = parent_run(self.store)
        self.store.client.update_run(self.parent, "RUNNING")
        self.run_id = self.store.create(self.name, {PARENT: self.parent, "stage": self.name, **host_tags()})
        self.store.log(self.run_id, params=self.params)
        self.lineage.log_inputs(self.run_id, self.name)
        self.send_at = 0

    def log_loss(self, loss: float) -> None:
        self.losses.append(loss)
        if time.monotonic() >= self.send_at:
            self.send_at = float("inf")  # after a failure, training does not wait for the server again
            with only_warning(f"the loss of {self.name}"):
                self.send(self.losses)
                self.send_at = time.monotonic() + LIVE_SECONDS

    def send(self, losses: list[float]) -> None:
        self.store.log_curve(self.run_id, "loss", enumerate(losses[self.sent :], self.sent + 1))
        self.sent = len(losses)

    def finish(self, metrics: Mapping[str, Any], artifacts: Sequence[Path]) -> dict[str, str]:
        """What the stage's metrics file is to say of its run. Without it, the next stage that can records one."""
        if not self.run_id:
            return {}
        with only_warning(self.name):
            if isinstance(losses := metrics.get("loss"), list):
                self.send(losses)
            self.store.log(self.run_id, metrics)
            self.lineage.log_outputs(self.run_id, self.name)
            for path in artifacts:
                self.store.client.log_artifact(self.run_id, str(path))
            self.lineage.runs[self.name] = self.store.get(self.run_id)
            gather(self.lineage, self.parent, [*self.upstream, self.name])
            self.end("FINISHED")
            return {"mlflow_run": self.run_id}
        return {}

    def fail(self, status: str) -> None:
        if self.run_id:
            with only_warning(f"the failure of {self.name}"):
                self.end(status)

    def end(self, status: str) -> None:
        self.store.client.set_terminated(self.run_id, status)
        # Under DVC alone no stage knows that it is the last, so each moves the end.
        if status != "FINISHED" or PIPELINE_RUN not in os.environ:
            self.store.client.set_terminated(self.parent, status)
