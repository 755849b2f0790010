"""What `score` would make of the data, found without the model's weights."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from visgain.data.examine import Examination, try_first_image
from visgain.data.rejections import TooManyRejected, allowance, count_by_kind, is_rejection_list
from visgain.errors import BadRecord, VisgainError
from visgain.loops import map_ahead, progress
from visgain.settings import Settings
from visgain.tables import write_table


def check_data(settings: Settings, out: Path | None) -> dict[str, Any]:
    if out and os.path.lexists(out) and not is_rejection_list(out):
        raise VisgainError(f"{out} already exists, and is no list of rejected records: name another file")
    with suppress(TooManyRejected):  # reported below
        try_first_image(settings.ingest)
    from visgain.models.preprocessor import load_preprocessor
    from visgain.models.views import tokenize, views_by_size

    model = load_preprocessor(settings.model)
    examination, view_of = Examination(settings.ingest), views_by_size(model)
    sizes: dict[str, tuple[int, int]] = {}

    def rows() -> Iterator[dict[str, Any]]:
        for record in examination.accepted():
            sizes.update((image.key, image.size) for image in record.new_images)
            yield record.row

    def measured(row: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        try:
            return row, tokenize(model, row["turns"], [view_of(sizes[key]) for key in row["images"]])
        except BadRecord as error:
            return row, error

    counts = Counter(to_score=0, text_only=0, cut=0, answer_tokens=0)
    sources: Counter[str] = Counter()
    refused, longest = [], 0
    for row, tokens in progress(map_ahead(measured, rows()), "check", "records"):
        if isinstance(tokens, BadRecord):
            refused.append((row["position"], row["id"], str(tokens)))
            continue
        counts["cut"] += tokens.is_cut_from(row["turns"])
        counts["to_score" if row["images"] else "text_only"] += 1
        longest = max(longest, int(tokens.places[-1]) + 1)
        if row["images"]:
            counts["answer_tokens"] += len(tokens.places)
            sources[row["source"]] += 1

    total = examination.total
    examination.rejected += refused
    rejected = examination.rejections().sort("position")
    if out:
        write_table(rejected, out.resolve())
    return {
        "files": len(examination.files),
        "records": total,
        **counts,
        "images": len(sizes),
        "images_found_by_other_suffix": examination.counts["images_found_by_other_suffix"],
        "longest": longest,
        "max_length": model.max_length,
        "sources": dict(sources.most_common()),
        "rejected": len(rejected),
        "reasons": [
            {"count": count, "position": position, "reason": reason}
            for _, count, position, reason in count_by_kind(rejected)
        ],
        "passed": counts["to_score"] > 0 and len(rejected) <= allowance(total, settings.ingest.max_rejected),
    }
