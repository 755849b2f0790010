"""How VIG is spread in each source of the training data, in benchmarks, and in further data sets."""

import json
from pathlib import Path
from typing import Any

import polars as pl

from visgain.analysis.charts import QUANTILES, draw_distributions, save_analysis
from visgain.cache import scratch_folder
from visgain.data.shards import Shards
from visgain.errors import VisgainError
from visgain.evaluation.benchmark import load_benchmark
from visgain.recipes.conversations import llava_record, write_records
from visgain.run import QuestionFolder, Run
from visgain.scoring.standalone import score_file
from visgain.settings import IngestSettings, Settings
from visgain.tables import scan_table

MOST_SOURCES = 12


def analyse_distribution(run: Run, name: str, settings: Settings) -> dict[str, Any]:
    own, groups = settings.analyse.distribution[name], training_groups(run)
    with scratch_folder() as scratch:
        other = Run(scratch / "run")
        for label, data in own.data.items():
            score_file(other, settings.model_copy(update={"ingest": data}))
            groups[f"data: {label}"] = scan_table(other.scores).select("vig").collect()["vig"].drop_nulls()
        for benchmark in own.benchmarks:
            answered = write_answered(benchmark, run.questions(benchmark), own.sample, scratch / benchmark)
            data = IngestSettings(data=answered, max_rejected=settings.ingest.max_rejected)
            score_file(other, settings.model_copy(update={"ingest": data}))
            groups[f"benchmark: {benchmark}"] = vig_without_stops(scan_table(other.scores))
    figures = {label: summary(vig) for label, vig in groups.items() if len(vig)}
    save_analysis(run, "distribution", name, figures, draw_distributions)
    return {"groups": len(figures)}


def vig_without_stops(scores: pl.LazyFrame) -> pl.Series:
    """A reference may end where no model would, before a full stop. That one loss would outweigh a short answer."""
    tokens = scores.select("position", "gains", "stops").explode("gains", "stops").filter(~pl.col("stops"))
    return tokens.group_by("position", maintain_order=True).agg(pl.mean("gains")).collect()["gains"]


def training_groups(run: Run) -> dict[str, pl.Series]:
    """All the records, and if they have several sources, the largest of those."""
    scores = scan_table(run.scores).select("position", "vig").drop_nulls()
    table = scores.join(
        scan_table(run.records).select("position", "source"), "position", maintain_order="left"
    ).collect()
    sources = sorted(table.partition_by("source"), key=len, reverse=True)
    largest = sources[:MOST_SOURCES] if len(sources) > 1 else []
    return {"training data": table["vig"]} | {f"training: {part['source'][0] or '.'}": part["vig"] for part in largest}


def write_answered(name: str, asked: QuestionFolder, sample: int, folder: Path) -> Path:
    """A benchmark's questions with their reference answers, as training records, which start with a capital."""
    images, reference = Shards(asked.images), load_benchmark(name).reference
    rows = scan_table(asked.table).drop_nulls("image").select("id", "image", "prompt", "truth").collect()
    records: list[dict[str, Any]] = []
    folder.mkdir(exist_ok=True)
    for id, image, prompt, truth in rows.sample(fraction=1, shuffle=True, seed=0).iter_rows():
        if len(records) < sample and (answer := reference(json.loads(truth))):
            (folder / f"{image}.jpg").write_bytes(images.read(image))  # an image is known by its content
            records.append(llava_record(id, f"{image}.jpg", [(prompt, answer[0].upper() + answer[1:])]))
    if not records:
        raise VisgainError(f"these questions of {name} have no reference answers to score: leave it out of analyse")
    write_records(folder / "records.json", records)
    return folder / "records.json"


def summary(vig: pl.Series) -> dict[str, Any]:
    quantiles = {str(share): vig.quantile(share, "linear") for share in QUANTILES}
    return {"records": len(vig), "mean": vig.mean(), "positive": (vig > 0).mean(), "quantiles": quantiles}
