"""Exports that carry the token masks, in the tokens of the model that is to be trained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visgain.data.shards import Shards
from visgain.errors import VisgainError
from visgain.exporting.files import ImageFolder
from visgain.exporting.formats import WRITERS, Example
from visgain.loops import map_ahead, progress
from visgain.models.preprocessor import load_preprocessor
from visgain.models.views import views_by_size
from visgain.outputs import write_output
from visgain.run import Run
from visgain.selection.kept import Kept
from visgain.selection.masks import current_facts
from visgain.settings import Settings
from visgain.storage import FORMAT, write_json
from visgain.tables import stream_rows


def export_masked(run: Run, arm: str, to: str, out: Path, settings: Settings) -> dict[str, Any]:
    if to == "swift" and current_facts(run, arm)["arm"]["tokens"] == "paper":
        raise VisgainError(
            "ms-swift puts loss on stop tokens that `tokens: paper` masks: export an arm with another rule"
        )
    if to == "llamafactory" and settings.base_model.image_options:
        raise VisgainError(
            "LLaMA-Factory makes the pixels with the model's own processor, so image options would give it another "
            "number of image tokens: save them in a copy of the model, and name that with --model"
        )
    model = load_preprocessor(settings.base_model)
    kept = Kept(run, arm, model, settings.ingest.max_rejected)
    shards, view_of = Shards(run.images), views_by_size(model)
    counts = {"records": 0, "tokens_active": 0}

    def examples() -> Iterator[Example]:
        records = stream_rows(kept.table)
        rows = map_ahead(lambda record: (record, kept.row(record, lambda key: view_of(shards.size(key)))), records)
        for record, row in progress(rows, "export", "records", kept.count):
            if row:
                counts["records"] += 1
                counts["tokens_active"] += len(row.targets)
                yield Example(record, row)

    with write_output(out) as draft:
        draft.mkdir()
        WRITERS[to](examples(), ImageFolder(shards, draft / "images", out.absolute() / "images"))
        model.processor.save_pretrained(draft / "processor")
        facts = {"format": FORMAT, "to": to, "model": model.name, **counts, **kept.lineage()}
        write_json(draft / "visgain.json", facts)
    return {**counts, **kept.counts(), "path": out}
