"""Fingerprint what the pipeline reads from outside. Stages depend on these small files instead of the things.

DVC can't ask the hub for a revision, and it is slow to check a large folder of images.
"""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from visgain.data.images import SUFFIXES
from visgain.errors import without_secrets
from visgain.folders import path_fingerprint
from visgain.hub import HUB_ID, data_set_commit, hub_fault, is_hub_name, model_commit
from visgain.layout import ALIGNED, DATA, DOWNLOADS, PREPARED, RUN, TUNED, WATCHED, own_paths
from visgain.settings import ModelSettings, Settings, model_named
from visgain.stage_inputs import paths_read, records_read
from visgain.stage_outputs import check_stage_outputs
from visgain.storage import PACKAGE, cache_folder, code_fingerprint, fingerprint, replacing, write_json

IMAGE_SUFFIXES = (*SUFFIXES, ".avif", ".ppm")
# The top-level modules that no stage imports.
INTERFACE_MODULES = "__main__.py", "cli.py", "login.py", "ui.py", "variants.py"


def watch(settings: Settings) -> None:
    root = Path.cwd()
    if (root / "dvc.yaml").exists():
        check_stage_outputs(root, settings)
    skipped = {*own_paths(root, settings), cache_folder().resolve()}
    record_inputs = {path for _, records in records_read(settings) for path in records.inputs}
    images_in = functools.cache(lambda folder: path_fingerprint(folder, skipped, suffixes=IMAGE_SUFFIXES))

    def is_made(path: Path, stage: str) -> bool:
        """By a stage that runs after this one, and on which dvc.yaml has the reader depend."""
        made = [] if stage.startswith("prepare") else [DATA / recipe for recipe in settings.prepare]
        made += [DOWNLOADS] if stage.startswith(("questions", "grade")) else []
        return any(Path(os.path.normpath(root / path)).is_relative_to(root / folder) for folder in made)

    @functools.cache
    def of_path(path: Path) -> str | None:
        if path in record_inputs and is_hub_name(str(path)) and HUB_ID.fullmatch(str(path)):
            return ask_hub(data_set_commit, str(path))
        return path_fingerprint(path.expanduser(), skipped)

    found: dict[str, Any] = {
        stage: {str(path): of_path(path) for path in paths if path and not is_made(path, stage)}
        for stage, paths in paths_read(settings).items()
    }
    for stage, data in with_images_beside(settings):
        if not is_made(data, stage) and data.expanduser().is_file():
            found[stage][f"images beside {data}"] = images_in(data.expanduser().parent)
    found |= {f"download@{name}": source for name, source in settings.download.items()}
    for name, own in settings.align.items():
        found[f"align@{name}"] |= {part: of_model(model, settings) for part, model in own.parts.items()}
    for name, planted in settings.analyse.planted.items():
        found[f"planted@{name}"] = of_model(model_named(planted.similarity), settings)
    found["model"] = of_model(settings.model, settings)
    found["base_model"] = of_model(settings.base_model, settings) if settings.train.model else found["model"]
    # A stage can't depend on a section that an older params.yaml lacks.
    found["tune"] = list(settings.tune)
    found["grade"] |= {"decode": settings.model_dump(mode="json")["decode"]}
    found["grade"] |= {"judge": fingerprint(without_secrets(settings.grade.judge.resolve_url() or ""))}
    modules = sorted(path.name for path in PACKAGE.glob("*.py") if path.name not in INTERFACE_MODULES)
    found["library"] = {name: code_fingerprint(name) for name in modules}
    found["analyses"] = settings.analyse.names
    with replacing(WATCHED) as draft:
        for name, fingerprints in found.items():
            write_json(draft / f"{name}.json", fingerprints)
    # Stages depend on these, also where nothing fills them.
    for folder in (PREPARED, DOWNLOADS, ALIGNED, TUNED, RUN.analyses):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".keep").touch()  # DVC warns of an empty one


def with_images_beside(settings: Settings) -> list[tuple[str, Path]]:
    """The data for which no folder of images is named. Benchmarks in other formats than JSON hold their images."""
    return [(stage, data) for stage, own in records_read(settings) if not own.images for data in own.inputs] + [
        (f"questions@{name}", asked.data)
        for name, asked in settings.questions.items()
        if not asked.images and asked.data.suffix.lower() in (".json", ".jsonl")
    ]


def of_model(model: ModelSettings, settings: Settings) -> dict[str, str | None]:
    folder = Path(model.name).expanduser()
    made = [*(ALIGNED / name for name in settings.align), *(DATA / recipe for recipe in settings.prepare)]
    if any(folder.resolve().is_relative_to(path.resolve()) for path in made):
        return {"name": model.name, "revision": None}  # a later stage makes it, and its readers depend on that one
    if folder.exists():
        # Always by contents, since a new fingerprint means new training.
        beside = [folder.resolve() / name for name in (".git", ".cache")]
        return {"name": model.name, "revision": path_fingerprint(folder, beside, by_contents=True)}
    return {"name": model.name, "revision": ask_hub(model_commit, model.name, model.revision)}


def ask_hub(commit_of: Any, name: str, *revision: str | None) -> str | None:
    """Its last answer stands while it gives none, or a lost connection would make finished work stale."""
    last = cache_folder() / "revisions" / fingerprint(commit_of.__name__, name, revision)
    try:
        commit = commit_of(name, *revision)
    except Exception as error:  # the stages that do without it can still run
        print(
            f"warning: {name} is no path here, and its revision can't be checked: {hub_fault(error)}", file=sys.stderr
        )
        return json.loads(last.read_text(encoding="utf-8")) if last.is_file() else None
    write_json(last, commit)
    return commit


def watched(root: Path, name: str) -> dict[str, str | None]:
    path = root / WATCHED / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
