"""The check before visgain replaces or deletes anything: the content, or a record beside it, must prove authorship."""

import json
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from visgain.errors import OutputConflict, VisgainError
from visgain.run import TRAINING_LOG, Run
from visgain.storage import digest

DISPOSABLE_NAME = re.compile(r"\.DS_Store|\..+\.[0-9a-f]{32}\.tmp|\..+\.visgain\.lock")
SHARD_NAME = re.compile(r"\d{5}\.tar")
# By the end of a JSON file's name, a key that it has beside `format`.
JSON_KEYS = {
    TRAINING_LOG: "loss",
    ".result.json": "data_hash",
    ".generation.json": "answers",
    "results.json": "selections",
    "visgain.json": "to",
}
REPORT_HEAD = re.compile(rb'<title>visgain report</title>\s*(?:<meta name="results" content="(\w+)">)?')
RESULTS_HEAD = re.compile(rb"\| +\|.*\n\| -+ \|.*\n\| Image records kept")


def check_replaceable(*targets: Path, recorded: Container[Path] = (), unfetched: Sequence[Path] = ()) -> None:
    """Raise OutputConflict if one of `targets` is or holds a file that visgain did not write.

    `recorded` has files that the caller knows to be visgain's. `unfetched` has files that exist only on a store.
    A model's directory may hold only that model's files.
    """
    for target in targets:
        log = read_own_json(target / TRAINING_LOG)
        for path in [*(path for path in unfetched if path.is_relative_to(target)), *list_contents(target)]:
            is_known = path in recorded or any(map(DISPOSABLE_NAME.fullmatch, path.relative_to(target).parts))
            if not (is_known or (is_model_file(path, target, log) if log else is_own_file(path))):
                raise OutputConflict(
                    f"{path} would be replaced, and it is not a file as visgain wrote it: move or delete it, or "
                    "choose another output path"
                )


def check_run_outputs(run: Run, *targets: Path) -> None:
    check_replaceable(*targets, unfetched=run.unfetched)


def list_contents(target: Path) -> Iterator[Path]:
    """Yield `target` if it is a file, or else the files and symlinks below it."""
    if target.is_dir():
        yield from (directory / name for directory, _, names in target.walk() for name in sorted(names))
    elif os.path.lexists(target):
        yield target


def is_own_file(path: Path) -> bool:
    if read_own_json(path):
        return True
    if path.suffix == ".parquet":
        return is_own_table(path)
    if SHARD_NAME.fullmatch(path.name):
        return is_own_table(path.with_name("index.parquet"))
    if path.name.endswith(".judge.jsonl"):
        return bool(read_own_json(path.with_name(path.name.replace(".judge.jsonl", ".result.json"))))
    if path.name == "report.html":
        return bool(match_report_head(path))
    if path.name == "results.md":
        return is_own_results(path)
    note = read_own_json(path.with_suffix(".generation.json"))
    return bool(note) and path.is_file() and digest(path.read_bytes()) in (note["answers"], note.get("replaces"))


def is_own_table(path: Path) -> bool:
    from visgain.tables import read_facts  # Polars is slow to import

    with suppress(VisgainError):
        return bool(read_facts(path))
    return False


def read_own_json(path: Path) -> dict[str, Any]:
    """Return the content of one of the files in JSON_KEYS, or an empty dict."""
    if key := next((key for ending, key in JSON_KEYS.items() if path.name.endswith(ending)), None):
        with suppress(OSError, ValueError):
            content = json.loads(path.read_bytes())
            if isinstance(content, dict) and {"format", key} <= content.keys():
                return content
    return {}


def is_model_file(path: Path, directory: Path, log: dict[str, Any]) -> bool:
    """The training log lists a model's files. In format version 1 the list is optional."""
    name = path.relative_to(directory).as_posix()
    return name in (TRAINING_LOG, *log["files"]) if "files" in log else path.parent == directory


def match_report_head(path: Path) -> re.Match[bytes] | None:
    with suppress(OSError), path.open("rb") as file:
        return REPORT_HEAD.search(file.read(1024))
    return None


def is_own_results(path: Path) -> bool:
    """A run's report holds the digest of its results.md. In format version 1 the digest is optional."""
    if read_own_json(path.with_suffix(".json")):  # a study's
        return True
    if not (head := match_report_head(path.with_name("report.html"))) or not path.is_file():
        return False
    content = path.read_bytes()
    return head[1].decode() == digest(content) if head[1] else bool(RESULTS_HEAD.match(content))
