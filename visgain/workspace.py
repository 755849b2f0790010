"""Make a DVC workspace anywhere, from the stages, flows and graph that the package carries."""

import os
import shutil
import sys
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from visgain.errors import VisgainError
from visgain.layout import ARTIFACTS, DATA, DATABASE, LIBRARY, PARAMS, PIPELINE, PREFECT_HOME, VARIANTS
from visgain.recipes.choices import recipe_changes
from visgain.settings import RecipeName, apply_changes, parse_settings
from visgain.stage_outputs import check_stage_outputs
from visgain.storage import PACKAGE, remove, replacing

TEMPLATE = PACKAGE / "template"
IGNORED = {
    ".gitignore": [
        "__pycache__/",
        *(f"/{name}" for name in (LIBRARY, f"{DATABASE}*")),
        *(f"/{folder}/" for folder in (DATA, VARIANTS, PREFECT_HOME, ARTIFACTS, "dvc_plots")),
    ],
    ".dvcignore": ["__pycache__", *(f"/{name}" for name in (LIBRARY / "template", VARIANTS, PREFECT_HOME, ARTIFACTS))],
}


def init(
    folder: str | Path,
    *,
    recipe: RecipeName = "demo",
    source: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """`source` is the folder of the recipe's data. `settings` go into params.yaml, by dotted name."""
    root = Path(folder).expanduser()
    params = YAML().load(TEMPLATE / PARAMS)  # keeps the comments
    for changes in [*recipe_changes(recipe, source), settings or {}]:
        apply_changes(params, changes)
    checked_settings = parse_settings(params)
    parts = [root / name for name in (*PIPELINE, PARAMS, LIBRARY, ".dvc")]
    for path in parts:
        if os.path.lexists(path):
            raise VisgainError(
                f"{path} already exists: choose another folder, or bring a workspace up to date with --upgrade"
            )
    root.mkdir(parents=True, exist_ok=True)
    try:
        write_params(root, params)
        start_dvc(root, use_git=True)
        copy_pipeline(TEMPLATE, root)
        check_stage_outputs(root, checked_settings)
    except BaseException:  # half a workspace would stand in the way of another try
        for path in parts:
            remove(path)
        raise


def write_params(root: Path, params: Any) -> None:
    with replacing(root / PARAMS) as draft, draft.open("w", encoding="utf-8") as file:
        YAML().dump(params, file)


def upgrade_workspace(folder: str | Path) -> Path:
    """Replace a workspace's graph, stages and flows with this release's. Returns an archive of the old ones."""
    root = workspace_at(folder)
    if not (root / LIBRARY).is_symlink() and (root / LIBRARY).exists():
        raise VisgainError(f"{root} holds visgain's own source, so there is nothing to upgrade")
    archive = root / f"before-upgrade-{datetime.now():%Y%m%d-%H%M%S-%f}.tar"
    with tarfile.open(archive, "x", dereference=True) as tar:
        for name in PIPELINE:
            if (root / name).exists():
                tar.add(root / name, name)
    copy_pipeline(TEMPLATE, root)
    return archive


def workspace_at(folder: str | Path) -> Path:
    root = Path(folder).expanduser().resolve()
    if not all((root / name).exists() for name in ("dvc.yaml", PARAMS, "stages")):
        raise VisgainError(f"{root} is no workspace: go to one, or make one with `visgain init DIR`")
    return root


def start_dvc(root: Path, use_git: bool) -> None:
    from dvc.exceptions import InitError
    from dvc.repo import Repo

    repo = None
    with suppress(InitError):  # the folder is in no git repository, or git ignores it
        repo = Repo.init(str(root), subdir=not (root / ".git").exists()) if use_git else None
    with repo or Repo.init(str(root), no_scm=True) as repo, repo.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)


def copy_pipeline(source: Path, root: Path) -> None:
    """Files that only `root` has, such as a user's own stages, stay."""
    shutil.copyfile(source / "dvc.yaml", root / "dvc.yaml")
    for name in PIPELINE[1:]:
        for path in (source / name).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                with replacing(root / path.relative_to(source)) as draft:
                    shutil.copyfile(path, draft)  # not its mode: an installed package may be read-only
    link_library(root)
    for name, lines in IGNORED.items():
        with (root / name).open("a+", encoding="utf-8") as file:
            file.seek(0)
            present = file.read().splitlines()
            if absent := [line for line in lines if line not in present]:
                file.write("\n" + "\n".join(absent) + "\n")


def link_library(root: Path) -> None:
    """dvc.yaml names the library's code by this link, so that an upgrade reruns the stages that it touches.

    Stages also import through it, so it has to follow the environment that they run in.
    """
    link = root / LIBRARY
    if link.exists() and not link.is_symlink():
        return
    elsewhere = [path for path in sys.path if Path(path).resolve() != root.resolve()]
    # An editable install is on no path, and has a finder of its own.
    specs = (finder.find_spec("visgain", elsewhere if finder is PathFinder else None) for finder in sys.meta_path)
    installed = next(filter(None, specs), None)
    package = (Path(installed.origin).parent if installed and installed.origin else PACKAGE).resolve()
    if link.resolve() != package:
        link.unlink(missing_ok=True)
        link.symlink_to(package, target_is_directory=True)
