"""Score a run's records. What the cache already holds is not scored again."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import polars as pl

from visgain.chunks import open_chunks
from visgain.data.rejections import allowance, check_rejected
from visgain.loops import THREADS, progress
from visgain.models.compile_check import compile_with_check, should_compile
from visgain.models.features import Features
from visgain.models.float8 import quantize_decoder
from visgain.models.vlm import Vlm
from visgain.parts import height
from visgain.run import Run
from visgain.scoring.engine import Job, ScoringEngine
from visgain.scoring.order import scoring_tasks
from visgain.scoring.results import SCORE_SCHEMA, result_row
from visgain.settings import ScoreSettings, Settings, select_portable_settings
from visgain.storage import code_fingerprint, fingerprint
from visgain.tables import read_facts, scan_table, write_table
from visgain.tasks import Task
from visgain.workers import Host, Work, ask, work_through

TASK_RECORDS = {"cpu": 32, "cuda": 2048}
MIN_RECORDS_FOR_PROCESSES = 256
CHUNK_SCHEMA = {"reason": pl.String, **SCORE_SCHEMA}


def score_run(run: Run, settings: Settings, host: Host) -> dict[str, Any]:
    scorer, tokenizer = ask(host, lambda vlm: (scorer_fingerprint(vlm, settings), vlm.chat.fingerprint))
    records = scan_table(run.records).select("position", "id", "key")
    unreadable = scan_table(run.unreadable).collect()
    total = len(unreadable) + height(records)
    with open_chunks("scores", scorer, CHUNK_SCHEMA, f"{settings.model.name}, {settings.score.reference}") as chunks:
        pending = chunks.missing(scan_table(run.records).select("key", "turns", "images"))
        tasks, count = scoring_tasks(run, pending, settings.score.reference, chunks.scratch), height(pending)
        start = partial(start_scoring, settings, count)
        rows = progress(work_through(host, start, tasks, count, TASK_RECORDS), "score", "records", count)
        chunks.save(until_too_many_rejected(rows, allowance(total, settings.ingest.max_rejected) - len(unreadable)))

        reasons = chunks.scan().select("key", "reason").drop_nulls().unique("key").collect(engine="streaming")
        refused = records.filter(pl.col("key").is_in(reasons["key"].implode())).collect(engine="streaming")
        rejected = pl.concat([unreadable, refused.join(reasons, "key").drop("key")]).sort("position")
        check_rejected(rejected, total, settings.ingest.max_rejected)
        scored = chunks.found(records).filter(pl.col("reason").is_null())
        write_table(rejected, run.rejected)
        content = read_facts(run.records)["records"]
        write_table(
            scored.select("position", "id", *SCORE_SCHEMA),
            run.scores,
            records=content,
            scorer=scorer,
            tokenizer=tokenizer,
            scores=fingerprint(content, scorer),
            settings=scorer_settings(settings),
            is_tuned=bool(settings.tune),
        )
        from_cache = scored.filter("cached").select(pl.count("vig")).collect(engine="streaming").item()
    return {**summarise_scores(run), "rejected": len(rejected), "from_cache": from_cache}


def start_scoring(settings: Settings, record_count: int, vlm: Vlm, workers: int) -> Work:
    features = Features(vlm, settings.score.feature_budget_gb, workers)
    work = scoring_with(settings.score, features, record_count / workers)
    optimize_scorer(vlm, settings, record_count / workers)
    return work


def optimize_scorer(vlm: Vlm, settings: Settings, record_count: float) -> None:
    """Quantize and compile `vlm`, as `settings` ask for a job of `record_count` records."""
    if settings.model.dtype == "float8":
        quantize_decoder(vlm)
    if should_compile(vlm, settings.score.compile, record_count):
        compile_with_check(vlm)


def scoring_with(settings: ScoreSettings, features: Features, record_count: float) -> Work:
    engine = ScoringEngine(features, settings.batch_tokens, choose_process_count(settings, features.vlm, record_count))

    def score_task(task: Task) -> Iterator[dict[str, Any]]:
        jobs = (Job(*row) for row in task.rows.select("key", "turns", "images").iter_rows())
        images, *blurred = task.shards
        return map(result_row, engine.score_jobs(jobs, images, blurred[0] if blurred else None))

    return score_task


def choose_process_count(settings: ScoreSettings, vlm: Vlm, record_count: float) -> int:
    if settings.processes is not None:
        return min(settings.processes, THREADS)
    is_worthwhile = vlm.device.type == "cuda" and vlm.family is not None and record_count >= MIN_RECORDS_FOR_PROCESSES
    return max(0, THREADS - 2) if is_worthwhile else 0


def scorer_fingerprint(vlm: Vlm, settings: Settings) -> str:
    reference = settings.blur.model_dump() if settings.score.reference == "blur" else settings.score.reference
    is_quantized = settings.model.dtype == "float8"
    return fingerprint(vlm.fingerprint, reference, is_quantized, code_fingerprint("scoring/*.py", "data/blur.py"))


def scorer_settings(settings: Settings) -> dict[str, Any]:
    """What `visgain train` needs to load the same model later, perhaps from another folder or on another machine."""
    values = select_portable_settings(settings.model_dump(mode="json"))
    values["model"]["name"] = settings.model.absolute_name
    return values


def until_too_many_rejected(rows: Iterable[dict[str, Any]], allowed: int) -> Iterator[dict[str, Any]]:
    """A run that is bound to fail should not go on for hours first."""
    for row in rows:
        yield row
        allowed -= row["reason"] is not None
        if allowed < 0:
            return


def summarise_scores(run: Run) -> dict[str, Any]:
    summary = scan_table(run.scores).select(
        scored=pl.count("vig"),
        text_only=pl.col("vig").null_count(),
        cut=pl.sum("cut"),
        tokens=pl.col("gains").list.len().cast(pl.Int64).sum(),
        mean_vig=pl.mean("vig"),
    )
    return summary.collect(engine="streaming").row(0, named=True)
