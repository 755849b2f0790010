"""What the commands print about data, selections and the cache."""

from typing import Any

from visgain.errors import escape_control_characters
from visgain.selection.reasons import REASONS

SOURCES_SHOWN = 30
COUNTS = {
    "text_only": "text-only, so not scored",
    "cut": "cut at a turn boundary to fit the model",
    "skipped": "skipped, since this model can't take them",
    "images_found_by_other_suffix": "had an image under another suffix than the one named",
    "from_cache": "taken from the cache",
}


def count_lines(done: dict[str, Any]) -> list[str]:
    return [f"{done[name]:,} {what}" for name, what in COUNTS.items() if done.get(name)]


def compute_rate(count: int, cached_count: int, seconds: float) -> float | None:
    """Return items per second without the cached ones, or None if all were cached."""
    return (count - cached_count) / seconds if count > cached_count else None


def format_rate(done: dict[str, Any]) -> str:
    text = f"{done['scored'] - done['from_cache']:,} records in {done['seconds']:.1f} s"
    rate = compute_rate(done["scored"], done["from_cache"], done["seconds"])
    return f"{text}: {rate:.3f} records/s" if rate else text


def source_lines(sources: dict[str, str]) -> list[str]:
    lines = [f"  {printable(name) or '(no folder)'}: {text}" for name, text in list(sources.items())[:SOURCES_SHOWN]]
    return lines + [f"  and {len(sources) - len(lines):,} more"] * (len(sources) > len(lines))


def printable(text: str) -> str:
    return escape_control_characters(" ".join(text.splitlines()))


def check_text(done: dict[str, Any]) -> str:
    lines = [
        "{records:,} records, with {images:,} distinct images".format(**done),
        "{to_score:,} to score, with {answer_tokens:,} answer tokens".format(**done),
        *source_lines({name: f"{count:,}" for name, count in done["sources"].items()}) * (len(done["sources"]) > 1),
        *count_lines(done),
        "The longest has {longest:,} tokens, and the limit is {max_length:,}".format(**done),
        "{rejected:,} rejected".format(**done),
        *(printable("  {count:,} like position {position}: {reason}".format(**kind)) for kind in done["reasons"]),
    ]
    return "\n".join(lines)


def format_fraction(count: int, total: int) -> str:
    return f"{count:,} of {total:,}" + (f" ({count / total:.0%})" if total else "")


def format_retention(counts: dict[str, int], tau: float | None = None) -> str:
    records = format_fraction(counts["records_kept"], counts["records_total"])
    tokens = format_fraction(counts["tokens_active"], counts["tokens_total"])
    return ("" if tau is None else f"tau {tau:.4f}, ") + f"{records} records, {tokens} tokens active"


def selection_text(done: dict[str, Any]) -> str:
    retention = done["retention"]
    taus = {name: counts["tau"] for name, counts in done.get("sources", {}).items()}
    sources = {name: format_retention(counts, taus.get(name)) for name, counts in retention["sources"].items()}
    lines = ["by source:", *source_lines(sources), "by answer tokens in a record:"]
    lines += [f"  {label}: {format_retention(counts)}" for label, counts in retention["lengths"].items()]
    if any(counts["total"] for counts in retention["answers"].values()):
        lines.append("answers with loss on their yes or no:")
        lines += [
            f"  {word}: {format_fraction(own['active'], own['total'])}" for word, own in retention["answers"].items()
        ]
    for level, heading in (("records", "records dropped:"), ("sentences", "sentences masked:")):
        if reasons := retention["reasons"][level]:
            lines += [heading, *(f"  {count:,} {reason}: {REASONS[reason]}" for reason, count in reasons.items())]
    if done["tau"] is not None and not taus:
        lines.append("tau {tau:.4f}".format(**done))
    lines.append("records: {records_kept:,} kept of {records_total:,}, and {text_only:,} text-only".format(**done))
    lines.append("tokens: {tokens_active:,} active of {tokens_kept:,} kept of {tokens_total:,}".format(**done))
    return "\n".join(lines)


def size_text(size: float) -> str:
    unit, scale = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"


def time_text(seconds: float) -> str:
    unit, scale = next(
        (pair for pair in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * pair[1]), ("s", 1)
    )
    return f"{seconds / scale:.1f} {unit}"


def estimate_text(done: dict[str, Any]) -> str:
    disk = {name: size_text(size) for name, size in done["bytes"].items()}
    lines = [
        "{records:,} records, of which {sampled:,} were scored as a sample".format(**done),
        f"Time: about {time_text(done['seconds'])} on {done['workers']} x {done['device']}, from an empty cache",
        "Disk: about {run} for the run, and in the cache {cache} and {features} of features".format(**disk),
    ]
    if "float8" in done:
        lines.append(
            "FP8 against bfloat16: gains differ by {mean_gain_difference:.3f} on average, {sign_change_fraction:.1%} "
            "change sign, and the records' rank correlation is {rank_correlation:.3f}".format(**done["float8"])
        )
    return "\n".join(lines)


def cache_text(entries: list[dict[str, Any]], ending: str) -> str:
    lines = [
        f"{entry['kind']:<12}{entry['key'][:8]}{size_text(entry['bytes']):>10}  "
        f"{'in use' if entry['in_use'] else time_text(entry['unused_days'] * 86400) + ' ago':<15}"
        f"{printable(entry['about'])}"
        for entry in entries
    ]
    return "\n".join([*lines, f"{size_text(sum(entry['bytes'] for entry in entries))} {ending}"])
