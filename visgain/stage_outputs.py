"""DVC deletes a stage's outputs before it runs the stage. These checks, which `watch` runs first, keep that safe."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from visgain.errors import OutputConflict
from visgain.layout import PARAMS
from visgain.ownership import check_replaceable, list_contents
from visgain.run import TRAINING_LOG
from visgain.settings import Settings, read_yaml
from visgain.stage_inputs import models_read, paths_read
from visgain.storage import PACKAGE, fingerprint, write_json

RECORDS = Path(".dvc/tmp/visgain")


def check_stage_outputs(root: Path, settings: Settings) -> None:
    """Raise OutputConflict if a stage would delete an input, or a file that no stage wrote."""
    stages = read_outputs(root)
    inputs = paths_read(settings)
    for reader, models in models_read(settings).items():
        inputs.setdefault(reader, []).extend(Path(model.name) for model in models)
    outputs = {(root / out).resolve(): name for name, stage in stages.items() for out in stage["outs"]}
    for reader, paths in inputs.items():
        for path in ((root / path.expanduser()).resolve() for path in paths if path):
            writer = next((outputs[parent] for parent in (path, *path.parents) if parent in outputs), None)
            if writer and reader in stages and writer not in stages[reader]["upstream"]:
                raise OutputConflict(
                    f"{path} is an input of {reader}, and DVC would delete it as an output of {writer}: move it "
                    "elsewhere, or use another directory for the workspace"
                )
    for name, out, recorded_files in find_unrecorded_outputs(root, stages):
        check_replaceable(root / out, recorded={root / file for file in recorded_files})
        if not recorded_files and (root / out / TRAINING_LOG).exists():
            raise OutputConflict(f"{root / out} holds a model that {name} did not train, and would delete: move it")


def read_outputs(root: Path) -> dict[str, Any]:
    """Return the `outs` and the `upstream` of each of visgain's stages. They are cached, since DVC starts slowly."""
    key = fingerprint([(root / name).read_bytes() for name in ("dvc.yaml", PARAMS)])
    cached = root / RECORDS / "graph.json"
    if cached.is_file() and (content := json.loads(cached.read_bytes()))["key"] == key:
        return content["stages"]
    from visgain.graph import read_stages, upstream_of

    stages, own_names = read_stages(root), read_yaml(PACKAGE / "template" / "dvc.yaml", "dvc.yaml")["stages"]
    outputs = {
        name: {"outs": stage.outs, "upstream": upstream_of(stages, name)}
        for name, stage in stages.items()
        if name.partition("@")[0] in own_names
    }
    write_json(cached, {"key": key, "stages": outputs})
    return outputs


def find_unrecorded_outputs(root: Path, stages: dict[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the stage, path and recorded files of each output that matches neither its record nor dvc.lock."""
    lock = None
    for name, stage in stages.items():
        record = read_record(root, name)
        for out in stage["outs"]:
            files = list_files(root, out)
            recorded_files = record.get(out, [])
            if recorded_files is None or set(files) <= set(recorded_files):
                continue
            if lock is None:  # it knows the outputs that came from DVC's cache or a remote
                from visgain.graph import read_lock

                lock = {entry["path"]: entry for stage in read_lock(root).values() for entry in stage.get("outs", [])}
            size = sum((root / file).stat().st_size for file in files if (root / file).exists())
            if out in lock and (len(files), size) == (lock[out].get("nfiles", 1), lock[out].get("size")):
                write_json(get_record_path(root, name), record := record | {out: files})
            else:
                yield name, out, recorded_files


def list_files(root: Path, out: str) -> list[str]:
    return [path.relative_to(root).as_posix() for path in list_contents(root / out) if path.name != ".DS_Store"]


def get_record_path(root: Path, stage: str) -> Path:
    return root / RECORDS / "stages" / f"{stage}.json"


def read_record(root: Path, stage: str) -> dict[str, list[str] | None]:
    path = get_record_path(root, stage)
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def record_outputs(root: Path, stage: str, outs: list[str]) -> Iterator[None]:
    """DVC has just deleted `outs`. While the block runs, or after a kill in it, all their files are the stage's."""
    path = get_record_path(root, stage)
    write_json(path, dict.fromkeys(outs))
    try:
        yield
    finally:
        write_json(path, {out: list_files(root, out) for out in outs})
