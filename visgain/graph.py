"""What dvc.yaml and dvc.lock say about a workspace's stages. DVC's API is used only to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx
from dvc.dependency import ParamsDependency
from dvc.exceptions import DvcException
from dvc.repo import Repo

from visgain.errors import VisgainError
from visgain.settings import read_yaml


@dataclass
class Stage:
    name: str
    upstream: list[str]
    params: list[str]  # dotted names of the settings that it depends on
    deps: list[str]
    outs: list[str]


def read_stages(workspace: Path) -> dict[str, Stage]:
    """In an order in which they can run."""
    try:
        with Repo(str(workspace)) as repo:
            graph = repo.index.graph  # its edges point upstream
    except DvcException as error:
        raise VisgainError(f"DVC can't read the pipeline in {workspace}: {error}") from None

    def is_ours(stage: object) -> bool:  # not data added with `dvc add`, nor another dvc.yaml's stage
        return Path(getattr(stage, "path", "")).resolve() == (workspace / "dvc.yaml").resolve()

    return {
        stage.name: Stage(
            stage.name,
            [other.name for other in graph.successors(stage) if is_ours(other)],
            [name for dep in stage.deps if isinstance(dep, ParamsDependency) for name in dep.params],
            [dep.def_path for dep in stage.deps if not isinstance(dep, ParamsDependency)],
            [out.def_path for out in stage.outs],
        )
        for stage in networkx.dfs_postorder_nodes(graph)
        if is_ours(stage)
    }


def upstream_of(stages: Mapping[str, Stage], name: str) -> list[str]:
    """All the stages that this one rests on, in the order in which they run."""
    needed = {name}
    for stage in reversed(list(stages.values())):
        if stage.name in needed:
            needed.update(stage.upstream)
    return [other for other in stages if other in needed and other != name]


def nearest_upstream(stages: Mapping[str, Stage], name: str) -> list[str]:
    """Without those that another of them implies, so that a drawing of the graph can be read."""
    implied = {further for other in stages[name].upstream for further in upstream_of(stages, other)}
    return [other for other in stages[name].upstream if other not in implied]


def read_lock(workspace: Path) -> dict[str, Any]:
    """The entry of a stage that is running is stale or missing."""
    lock = workspace / "dvc.lock"
    return read_yaml(lock, str(lock))["stages"] if lock.exists() else {}


def is_up_to_date(workspace: Path, name: str) -> bool:
    """Far quicker than starting DVC. False where it can't tell, such as while another DVC holds the lock."""
    try:
        with Repo(str(workspace)) as repo:
            return not repo.status([f"{workspace / 'dvc.yaml'}:{name}"])
    except DvcException:
        return False
