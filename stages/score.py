import time
from typing import Any

from visgain.reporting.summaries import compute_rate, count_lines, format_rate
from visgain.scoring.score import score_run
from visgain.settings import Settings
from visgain.stage import RUN, run_stage
from visgain.workers import open_host, seconds_starting


def score(settings: Settings, _: str) -> dict[str, Any]:
    with open_host(settings.cluster, settings.scorer_model) as host:
        started = time.perf_counter()
        metrics = score_run(RUN, settings, host)
        seconds = time.perf_counter() - started - seconds_starting(host)
    print(*count_lines(metrics), format_rate(metrics | {"seconds": seconds}), sep="\n")
    rate = compute_rate(metrics["scored"], metrics["from_cache"], seconds)
    return metrics | ({"records_per_second": rate} if rate else {})


run_stage(score)
