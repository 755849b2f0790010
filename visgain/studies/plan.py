"""A study's runs of the pipeline: each condition with each seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgain.errors import VisgainError, some_of
from visgain.layout import PARAMS
from visgain.settings import BASE, Settings, load_settings
from visgain.variants import Variant, arm_changes


@dataclass
class Replicate:
    condition: str
    seed: int
    changes: dict[str, Any]
    variant: Variant

    @property
    def labels(self) -> dict[str, str]:
        """For each of those who answer, its name in the study."""
        return {arm: f"{self.condition}/{arm}" for arm in self.variant.settings.answerers}


def plan_study(root: Path) -> list[Replicate]:
    """Every fault in the settings shows here, before the hours of work."""
    study = load_settings(root / PARAMS).study
    if len(set(study.seeds)) < len(study.seeds):
        raise VisgainError("study.seeds names a seed twice, which would count one run as two")
    replicates = []
    for seed in study.seeds:
        for condition, own in study.conditions.items():
            # Without the study, so that a further seed or condition leaves the others' folders as they are.
            changes: dict[str, Any] = own | {"study": {}}
            changes |= seed_changes(load_settings(root / PARAMS, changes), seed)
            replicates.append(Replicate(condition, seed, changes, Variant(root, changes)))
    labels = dict.fromkeys(label for each in replicates for label in each.labels.values())
    if unknown := [label for pair in study.pairs for label in pair if label not in labels]:
        raise VisgainError(f"study.pairs names {some_of(unknown)}, and the study has only {some_of(labels, 30)}")
    by_label = {label: each.variant.settings for each in replicates for label in each.labels.values()}
    for label, reference in comparisons(replicates, study.pairs):
        first, second = by_label[label], by_label[reference]
        if (first.questions, first.grade) != (second.questions, second.grade):
            raise VisgainError(f"{label} is compared with {reference}, so they need the same `questions` and `grade`")
    return replicates


def seed_changes(settings: Settings, seed: int) -> dict[str, Any]:
    sections = [*(f"align.{name}" for name in settings.align), *(f"tune.{name}" for name in settings.tune)]
    return arm_changes(settings, None, None, seed) | {f"{section}.seed": seed for section in sections}


def comparisons(replicates: list[Replicate], pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each arm with the control, which is the study's first arm: in its own condition, if that trains it."""
    first = replicates[0]
    control = first.variant.settings.run_arms[0]
    against_control = [
        (label, each.labels.get(control, first.labels[control]))
        for each in replicates
        for arm, label in each.labels.items()
        if arm not in (BASE, control)
    ]
    return list(dict.fromkeys([*against_control, *pairs]))
