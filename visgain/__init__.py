"""Measure how much training records and their answer tokens depend on the image, and train on the part that does."""

from visgain.api import (
    align,
    check,
    estimate,
    eval,
    explain,
    export,
    grade,
    report,
    score,
    select,
    train,
)
from visgain.cache import list_cache, prune_cache
from visgain.errors import VisgainError
from visgain.telemetry import switch_off_telemetry
from visgain.workspace import init

switch_off_telemetry()

__all__ = [
    "VisgainError",
    "align",
    "check",
    "estimate",
    "eval",
    "explain",
    "export",
    "grade",
    "init",
    "list_cache",
    "prune_cache",
    "report",
    "score",
    "select",
    "train",
]
