"""Ingest, blur and score in one go, without DVC."""

import time
from typing import Any

from visgain.data.examine import try_first_image
from visgain.data.ingest import ingest_in_place
from visgain.data.references import blur_images
from visgain.data.rejections import listing_rejections
from visgain.locks import refusing_others
from visgain.ownership import check_run_outputs
from visgain.run import Run
from visgain.settings import Settings
from visgain.staging import staging
from visgain.storage import remove_drafts
from visgain.workers import open_host, seconds_starting


def score_file(run: Run, settings: Settings) -> dict[str, Any]:
    """The run's earlier results stay whole unless this succeeds."""
    check_run_outputs(run, run.ingest, run.blurred, run.scores, run.rejected, run.rejected_in_failure)
    with listing_rejections(run):
        try_first_image(settings.ingest)
    run.root.mkdir(parents=True, exist_ok=True)
    with refusing_others(run.lock(), f"another visgain is using {run.root}"):
        remove_drafts(run.root)
        scorer = settings.scorer_model
        with staging(run) as staged, listing_rejections(run), open_host(settings.cluster, scorer) as host:
            # Imported late, so that a mistyped path is refused before the seconds that torch takes.
            from visgain.scoring.score import score_run

            started = time.perf_counter()
            ingested = ingest_in_place(staged, settings.ingest)
            blur_images(staged, settings)
            scored = score_run(staged, settings, host)
            seconds = time.perf_counter() - started - seconds_starting(host)
        run.rejected_in_failure.unlink(missing_ok=True)
    return {**ingested, **scored, "seconds": seconds}
