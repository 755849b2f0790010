"""A study's figures as Markdown: a row for each arm, and a table for each benchmark."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from visgain.reporting.grades import figure, markdown_table

ONE_SEED = "One seed. In brackets: 95% intervals from resampling images, which leave out the luck of training."
SEVERAL = "Means over {count} seeds. In brackets: 95% intervals that allow for both the seeds and the test images."


def study_markdown(figures: dict[str, Any]) -> str:
    count = len(figures["seeds"])
    parts = [ONE_SEED if count == 1 else SEVERAL.format(count=count), "## Selection", selection_table(figures)]
    for name, about in figures["benchmarks"].items():
        parts.append("## {title}: {questions:,} questions on {images:,} images".format(**about))
        parts += benchmark_tables(name, about, figures) if about["headline"] else ["Not graded."]
    for name, by_seed in figures["planted"].items():
        parts += [f"## Finding planted faults, {name}", planted_table(by_seed)]
    return "\n\n".join(parts) + "\n"


def selection_table(figures: dict[str, Any]) -> str:
    rows = [["", "Records kept", "Tokens with loss", "tau"]]
    for label, by_seed in figures["selections"].items():
        counts = (f"{fmean(own[name] for own in by_seed):,.0f}" for name in ("records_kept", "tokens_active"))
        taus = [own["tau"] for own in by_seed if own["tau"] is not None]
        rows.append([label, *counts, f"{fmean(taus):.3f}" if taus else ""])
    return markdown_table(rows)


def benchmark_tables(name: str, about: dict[str, Any], figures: dict[str, Any]) -> Iterator[str]:
    """The first headline metric also gets its relative change."""
    headline, decimals = about["headline"], about["decimals"]
    levels, changes = (
        {label: own[name] for label, own in figures[part].items() if name in own} for part in ("arms", "differences")
    )
    rows = [[label, *(figure(own.get(metric), decimals) for metric in headline)] for label, own in levels.items()]
    yield markdown_table([["", *headline.values()], *rows])
    first = next(iter(headline))
    rows = [
        [
            label,
            *(figure(own.get(metric), decimals, "+") for metric in headline),
            figure(own[first]["relative"], 1, "+"),
        ]
        for label, own in changes.items()
    ]
    if rows:
        yield markdown_table([["Paired differences", *headline.values(), f"{headline[first]}, relative, %"], *rows])


def planted_table(by_seed: list[dict[str, Any]]) -> str:
    """With several seeds, the interval spans all of theirs."""
    signs = next(iter(by_seed[0].values()))["auroc"]
    rows = [["AUROC", "Faulty", *signs]]
    for fault, own in by_seed[0].items():
        cells = []
        for sign in signs:
            values, lows, highs = (
                [each[fault]["auroc"][sign][part] for each in by_seed] for part in ("value", "low", "high")
            )
            cells.append(figure({"value": fmean(values), "low": min(lows), "high": max(highs)}, 2))
        rows.append([fault, "{faulty:,} of {total:,}".format(**own), *cells])
    return markdown_table(rows)
