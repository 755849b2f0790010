"""A benchmark's result in words and tables."""

import json
from typing import Any

from visgain.errors import escape_control_characters
from visgain.reporting.summaries import compute_rate

INTERVALS = "In brackets: 95% intervals from resampling images. None is shown where all draws agree."


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in ruled)


def figure(estimate: dict[str, Any] | None, decimals: int, sign: str = "") -> str:
    if not estimate or estimate["value"] is None:
        return "unknown"
    value, low, high = (f"{estimate[part]:{sign}z.{decimals}f}" for part in ("value", "low", "high"))
    # Where all images agree the bootstrap sees no spread, and an interval of no width would claim certainty.
    return value if low == high else f"{value} ({low} to {high})"


def decoding_text(decoding: dict[str, Any]) -> str:
    own = ", ".join(f"{name} {json.dumps(value)}" for name, value in decoding.get("settings", {}).items())
    return decoding["method"] + f" ({own})" * bool(own)


def describe(result: dict[str, Any]) -> str:
    decoding, judge = result["decoding"], result.get("judge")
    sentences = [
        "{title}, protocol {protocol}: {method}. {questions:,} questions on {images:,} images".format(**result),
        f"Data hash {result['data_hash'][:12]}",
        decoding and f"Decoding: {decoding_text(decoding)}, at most {decoding['max_new_tokens']:,} new tokens",
        judge and f"Judge: {', '.join(judge['models'])}" + (f", mean of {judge['runs']} runs" * (judge["runs"] > 1)),
        *(
            f"{name} is not the pinned copy"
            for name, used in result.get("assets", {}).items()
            if used.get("pinned") is False
        ),
        result["images_trained_on"] and f"{result['images_trained_on']:,} of the images are in the training data",
        result.get("not_graded") and f"Saved, but {result['not_graded']}",
    ]
    return ". ".join(filter(None, sentences)) + "."


def result_text(result: dict[str, Any]) -> str:
    """Every metric, the headline ones first."""
    changes, decimals = result.get("differences"), result["decimals"]
    rows = [[result["title"], "Result", *(["Difference"] if changes else [])]]
    for metric in dict.fromkeys([*result["headline"], *sorted(result["metrics"])]):
        change = [figure(changes.get(metric), decimals, "+")] if changes else []
        rows.append([result["headline"].get(metric, metric), figure(result["metrics"][metric], decimals), *change])
    lines = [markdown_table(rows), "", INTERVALS, f"Unparsed: {result['unparsed']:,}."] if result["metrics"] else []
    lines.append(describe(result))
    if "answers" in result:
        rate = compute_rate(result["questions"], result["from_cache"], result["seconds"])
        suffix = f": {rate:.3f} questions/s" if rate else ""
        lines.append(f"The answers are in {result['answers']}")
        lines.append(f"{result['generated']:,} answers generated in {result['seconds']:.1f} s{suffix}")
    return escape_control_characters("\n".join(lines))
