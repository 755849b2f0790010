"""The table of arms against benchmarks."""

import json
from dataclasses import dataclass, field
from typing import Any

from visgain.errors import escape_control_characters
from visgain.reporting.grades import INTERVALS, describe, figure, markdown_table
from visgain.reporting.methods import methods_table
from visgain.run import Run
from visgain.selection.masks import current_facts
from visgain.settings import BASE, Arm

SELECTION_ROWS = {
    "Image records kept": "{records_kept:,} of {records_total:,}",
    "Answer tokens kept": "{tokens_kept:,} of {tokens_total:,}",
    "Tokens with loss": "{tokens_active:,}",
}


@dataclass
class Results:
    rows: list[list[str]]  # the first holds the headings
    differences: list[list[str]]  # likewise; empty where nothing is graded
    notes: list[str]
    methods: list[list[str]] = field(default_factory=list)

    def markdown(self) -> str:
        tables = [markdown_table(rows) for rows in (self.rows, self.differences, self.methods) if rows]
        text = "\n\n".join([*tables, "\n".join(f"- {note}" for note in self.notes)])
        return escape_control_characters(text.rstrip()) + "\n"


def results_table(run: Run, arms: list[str], graded: bool, note: str) -> Results:
    facts = {arm: current_facts(run, arm) for arm in arms}
    selections = {arm: facts[arm]["metrics"] for arm in arms}
    if graded:  # a model with other tokens than the scorer's has counts of its own
        selections = {arm: json.loads(run.training_log(arm).read_text(encoding="utf-8"))["selection"] for arm in arms}
    columns = [BASE, *arms] if graded else arms
    results = Results([["", *columns]], [], [note] if note else [])
    for label, cell in SELECTION_ROWS.items():
        results.rows.append([label, *(cell.format(**selections[arm]) if arm in selections else "" for arm in columns)])
    taus = {arm: f"{metrics['tau']:.3f}" for arm, metrics in selections.items() if metrics["tau"] is not None}
    results.rows.append(["tau", *(taus.get(arm, "") for arm in columns)])
    if by_source := [arm for arm in taus if Arm(**facts[arm]["arm"]).per_source]:
        results.notes.append(f"In {', '.join(by_source)}, each source has a tau of its own, and the lowest is shown.")
    if graded:
        add_grades(results, grades := json.loads(run.grades.read_text(encoding="utf-8")), arms)
        results.methods, notes = methods_table(grades, {arm for arm in arms if Arm(**facts[arm]["arm"]).lacing})
        results.notes += notes
    return results


def add_grades(results: Results, grades: dict[str, Any], arms: list[str]) -> None:
    pairs = [f"{arms[0]} - {BASE}", *(f"{arm} - {arms[0]}" for arm in arms[1:])]
    results.differences = [["Paired differences", *pairs]]
    results.notes.append(INTERVALS)
    for name in grades["arms"][BASE]:
        by_arm = {arm: grades["arms"][arm][name] for arm in [BASE, *arms]}
        first = by_arm[BASE]
        if not first["headline"]:
            results.rows.append([first["title"], *[first["not_graded"].partition(":")[0]] * len(by_arm)])
        for metric, label in first["headline"].items():
            cells = (figure(result["metrics"].get(metric), first["decimals"]) for result in by_arm.values())
            changes = (figure(grades["differences"][pair][name].get(metric), first["decimals"], "+") for pair in pairs)
            results.rows.append([label, *cells])
            results.differences.append([label, *changes])
        unparsed = ", ".join(f"{arm} {result['unparsed']}" for arm, result in by_arm.items() if result.get("unparsed"))
        results.notes.append(f"{describe(first)} Unparsed: {unparsed or 'none'}.")


def estimates(run: Run, arms: list[str]) -> list[dict[str, Any]]:
    """A row for each arm and headline metric that has a value."""
    grades = json.loads(run.grades.read_text(encoding="utf-8"))["arms"]
    return [
        {
            "arm": arm,
            "name": f"{name}.{metric}",
            "label": label,
            **{part: own[part] for part in ("value", "low", "high")},
        }
        for arm in [BASE, *arms]
        for name, result in grades[arm].items()
        for metric, label in result["headline"].items()
        if (own := result["metrics"][metric])["value"] is not None
    ]
