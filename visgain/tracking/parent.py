"""The run that stands for one run of the pipeline. It gathers the settings, results and report of its stages."""

import os
import socket
from itertools import batched
from pathlib import Path
from typing import Any

import psutil

from visgain.graph import read_stages
from visgain.layout import RUN
from visgain.tracking import PIPELINE_NAME, PIPELINE_RUN
from visgain.tracking.lineage import PARENT, Lineage, fitted
from visgain.tracking.store import NOTE, Store, as_key, only_warning

LINKS_IN_A_LINE = 16  # a long description is cut between lines


def parent_run(store: Store, key: str | None = None, name: str | None = None) -> str:
    key = key or os.environ.get(PIPELINE_RUN) or f"dvc-{process_key(dvc_process())}"
    if found := store.search(f"tags.pipeline_run = '{key}'"):
        return found[0].info.run_id
    name = name or os.environ.get(PIPELINE_NAME) or os.environ.get("DVC_EXP_NAME") or "dvc repro"
    return store.create(name, {"pipeline_run": key})


def dvc_process() -> Any:
    """DVC gives its stages no run id, but they all descend from one process: the nearest that is no stage's."""
    this = psutil.Process()
    return next((parent for parent in this.parents() if "DVC_STAGE" not in parent.environ()), this)


def process_key(process: Any) -> str:
    return f"{process.pid}-{process.create_time():.2f}"  # ids are used again


def host_tags() -> dict[str, str]:
    return {"host": socket.gethostname(), "process": process_key(psutil.Process())}


def end_abandoned_runs(store: Store) -> None:
    """A stage that was killed outright could not say so."""
    for run in store.search("attributes.status = 'RUNNING'"):
        tags = run.data.tags
        if tags.get("host") == socket.gethostname() and not is_alive(tags["process"]):
            for run_id in (run.info.run_id, tags[PARENT]):
                store.client.set_terminated(run_id, "KILLED")


def is_alive(key: str) -> bool:
    try:
        return process_key(psutil.Process(int(key.partition("-")[0]))) == key
    except psutil.NoSuchProcess:
        return False


def gather(lineage: Lineage, parent: str, names: list[str]) -> None:
    """Link the stages, whether they ran now or their outputs come from an earlier run."""
    store = lineage.store
    known = store.get(parent).data
    names = [name for name in lineage.stages if name in names or tag_of(name) in known.tags]
    runs = {name: lineage.run_of(name) for name in names}
    lines = []
    for heading, is_new in (("Made now", True), ("Reused", False)):
        if links := [lineage.link(name) for name in names if (runs[name].data.tags.get(PARENT) == parent) == is_new]:
            first, *rest = map(" · ".join, batched(links, LINKS_IN_A_LINE))
            lines += [f"**{heading}:** {first}", *rest, ""]
    params = {key: value for run in runs.values() for key, value in run.data.params.items() if key not in known.params}
    if "grade" in runs and tag_of("grade") not in known.tags:
        lineage.log_all_results(parent)
    if "report" in runs:
        store.client.log_artifact(parent, str(lineage.root / RUN.report))
        table = (lineage.root / RUN.results).read_text(encoding="utf-8").partition("\n\n")[0]
        # As code, since MLflow draws a table's columns with no gaps.
        lines = [f"[Open the report]({report_link(store, parent)})", "", *lines, "```", table, "```"]
    origins = lineage.origins(names[-1]) if names else {}
    store.log(parent, params=params, tags={NOTE: fitted(lines), **lineage.made_by(names), **origins})


def tag_of(stage: str) -> str:
    return as_key(f"made_by.{stage}")


def report_link(store: Store, run_id: str) -> str:
    return store.link(run_id, "artifacts", RUN.report.name)


def end_pipeline(root: Path, key: str, name: str, done: list[str], status: str) -> dict[str, str]:
    """For a flow, which knows when a run is over and what it skipped. Returns links within MLflow's UI."""
    with only_warning("the end of the run"):
        store = Store(root)
        lineage, parent = Lineage(store, root, read_stages(root)), parent_run(store, key, name)
        gather(lineage, parent, lineage.finished(done))
        store.client.set_terminated(parent, status)
        return {"Run in MLflow": store.link(parent), "Report": report_link(store, parent)}
    return {}
