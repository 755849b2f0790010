"""What a stage's run holds: its inputs, the runs that made them, and its checkpoint or results."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from visgain.graph import Stage, read_lock, upstream_of
from visgain.layout import METRICS, PARAMS, RUN, metrics_file
from visgain.settings import BASE
from visgain.storage import fingerprint
from visgain.tables import read_facts
from visgain.tracking.store import LONGEST_TEXT, NOTE, Store, as_key, as_texts
from visgain.watch import watched

PARENT = "mlflow.parentRunId"


@dataclass
class Lineage:
    store: Store
    root: Path
    stages: Mapping[str, Stage]
    runs: dict[str, Any] = field(default_factory=dict)  # by stage, as they are found

    def __post_init__(self) -> None:
        self.lock = read_lock(self.root)

    def read(self, path: Path) -> Any:
        return json.loads((self.root / path).read_text(encoding="utf-8"))

    def finished(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self.lock and (self.root / metrics_file(name)).is_file()]

    def run_of(self, name: str) -> Any:
        """The run that made a finished stage's outputs."""
        if name not in self.runs:
            metrics = self.read(metrics_file(name))
            found = self.store.get(run_id) if (run_id := metrics.get("mlflow_run", "")).isalnum() else None
            self.runs[name] = found or self.late_run(name, metrics)
        return self.runs[name]

    def late_run(self, name: str, metrics: dict[str, Any]) -> Any:
        """For outputs that were pulled, or made while the server was down. There is one, however often it is asked."""
        key = fingerprint(name, self.lock[name]["outs"])
        if found := self.store.search(f"tags.recorded_late = '{key}' and attributes.status = 'FINISHED'"):
            return found[0]
        run_id = self.store.create(name, {"stage": name, "recorded_late": key})
        self.store.log(run_id, metrics, self.lock[name].get("params", {}).get(str(PARAMS)))
        self.log_inputs(run_id, name)
        self.log_outputs(run_id, name)
        if name.startswith("train@"):
            self.store.log_curve(run_id, "loss", enumerate(self.read(RUN.training_log(arm_of(name)))["loss"], 1))
        self.store.client.set_terminated(run_id)
        return self.store.get(run_id)

    def outputs(self, name: str) -> dict[str, str]:
        """DVC's hash of each."""
        outs = self.lock.get(name, {}).get("outs", [])
        return {out["path"]: out["md5"] for out in outs if not PurePosixPath(out["path"]).is_relative_to(METRICS)}

    def origins(self, name: str) -> dict[str, Any]:
        """The data and the models that a stage rests on."""
        kinds = {each.partition("@")[0] for each in [name, *upstream_of(self.stages, name)]}
        facts: dict[str, Any] = {}
        if "score" in kinds:
            facts["scorer"] = watched(self.root, "model")
        if kinds & {"train", "generate_base"}:
            facts["base_model"] = watched(self.root, "base_model")
        if "ingest" in kinds and (self.root / RUN.records).is_file():
            facts["data_hash"] = read_facts(self.root / RUN.records)["records"]
        return facts

    def log_inputs(self, run_id: str, name: str) -> None:
        stage, upstream = self.stages[name], self.finished(upstream_of(self.stages, name))
        direct = self.finished(stage.upstream)

        def is_read(path: PurePosixPath) -> bool:
            return any(path.is_relative_to(dep) or PurePosixPath(dep).is_relative_to(path) for dep in stage.deps)

        read = {
            path: md5 for other in direct for path, md5 in self.outputs(other).items() if is_read(PurePosixPath(path))
        }
        self.store.log_inputs(run_id, read, "input", [model for other in direct if (model := self.model_of(other))])
        rows = [
            f"| {self.link(other)} | {', '.join(f'`{path}` {md5[:8]}' for path, md5 in self.outputs(other).items())} |"
            for other in reversed(upstream)
        ]
        note = {NOTE: fitted(["| Made from | Outputs and their DVC hashes |", "|---|---|", *rows])} if rows else {}
        self.store.log(run_id, tags=note | self.made_by(upstream))

    def log_outputs(self, run_id: str, name: str) -> None:
        self.store.log(run_id, tags=self.origins(name))
        if name.startswith("train@"):
            self.log_checkpoint(run_id, name)
        if name == "grade":
            self.log_results(run_id)

    def made_by(self, names: list[str]) -> dict[str, Any]:
        return {"made_by": {name: self.run_of(name).info.run_id for name in names}}

    def link(self, name: str) -> str:
        return f"[{name}]({self.store.link(self.run_of(name).info.run_id)})"

    def model_of(self, name: str) -> str | None:
        return self.run_of(name).data.tags.get("model_id") if name.startswith("train@") else None

    def log_checkpoint(self, run_id: str, name: str) -> None:
        """The weights stay with DVC."""
        import mlflow
        from mlflow.entities import LoggedModelOutput

        arm = arm_of(name)
        hashes = {
            kind: self.outputs(stage).get(str(path))
            for kind, stage, path in (("masks", f"mask@{arm}", RUN.mask(arm)), ("scores", "score", RUN.scores))
        }
        tags = as_texts({"path": self.root.resolve() / RUN.model(arm), "md5": hashes, **self.origins(name)})
        tags[NOTE] = fitted([f"- {key}: `{value}`" for key, value in tags.items()])  # a model's page shows no tags
        with self.store.as_default():
            model = mlflow.create_external_model(
                arm, run_id, tags, self.store.get(run_id).data.params, experiment_id=self.store.experiment
            )
        self.store.client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
        self.store.log(run_id, tags={"model_id": model.model_id})

    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        return self.read(RUN.grades)["arms"]

    def log_results(self, run_id: str) -> None:
        """Also on each arm's own run and model, under one name for all arms, so that they can be compared."""
        self.log_all_results(run_id)
        for arm, results in self.results().items():
            for stage in self.finished(["generate_base" if arm == BASE else f"train@{arm}", f"decode@{arm}"]):
                own = self.choose_result_run(stage, results, run_id)
                model = {"model_id": model_id} if (model_id := self.model_of(stage)) else {}
                for name, result in results.items():
                    title, digest = f"{name} ({result['protocol']})", result["data_hash"]
                    self.store.log_inputs(own, {title: digest}, "evaluation")
                    about = {"dataset_name": title, "dataset_digest": digest, **model}
                    self.store.log(own, {name: headline(result)}, about=about)

    def choose_result_run(self, stage: str, benchmarks: Iterable[str], grade_run_id: str) -> str:
        """Return the id of the stage's own run, or of a new one if that has the results of an earlier grading."""
        run = self.store.get(self.run_of(stage).info.run_id)
        prefixes = tuple(f"{as_key(name)}." for name in benchmarks)
        if not any(key.startswith(prefixes) for key in run.data.metrics):
            return run.info.run_id
        tags = {PARENT: grade_run_id, as_key(f"made_by.{stage}"): run.info.run_id}
        run_id = self.store.create(f"grade@{arm_of(stage) or BASE}", tags)
        self.store.log(run_id, params=run.data.params)
        self.store.client.set_terminated(run_id)
        return run_id

    def log_all_results(self, run_id: str) -> None:
        by_arm = {arm: {name: headline(each) for name, each in own.items()} for arm, own in self.results().items()}
        self.store.log(run_id, by_arm)


def arm_of(stage: str) -> str:
    return stage.partition("@")[2]


def headline(result: dict[str, Any]) -> dict[str, float | None]:
    """With the ends of each 95% interval."""
    return {
        metric + suffix: result["metrics"][metric][part]
        for metric in result["headline"]
        for suffix, part in (("", "value"), ("_low", "low"), ("_high", "high"))
    }


def fitted(lines: list[str]) -> str:
    """Whole lines, as many as a tag takes."""
    text = "\n".join(lines)
    return text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 5].rpartition("\n")[0] + "\n\n..."
