"""Time visgain's public operations. Loading, compiling and saving the model are timed apart from the rest."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import polars as pl
import torch

import visgain
from benchmarks.gpu.workload import Record, Workload
from visgain.models.transfer import HostCopy
from visgain.scoring.engine import PreparedRecord
from visgain.storage import remove

SETUP_FUNCTIONS = {
    "visgain.models.loading.load_vlm": "loading",
    "visgain.training.train.load_vlm": "loading",
    "visgain.scoring.score.optimize_scorer": "compiling",
    "visgain.training.steps.compile_with_check": "compiling",
    "visgain.evaluation.generate.compile_with_check": "compiling",
}


@dataclass
class Timing:
    rate: float  # per second, without loading and compiling
    compile_seconds: float = 0


@contextmanager
def time_operation() -> Iterator[Counter[str]]:
    """The counter receives the seconds of `loading`, `compiling` and the remaining `work`."""
    seconds: Any = Counter()

    def add_timer(function: Callable[..., Any], category: str) -> Callable[..., Any]:
        def call_timed(*args: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*args)
            seconds[category] += time.perf_counter() - start_time
            return result

        return call_timed

    timed_functions = {name: add_timer(resolve_name(name), category) for name, category in SETUP_FUNCTIONS.items()}
    with ExitStack() as patches:
        for name, function in timed_functions.items():
            patches.enter_context(patch(name, function))
        start_time = time.perf_counter()
        yield seconds
        seconds["work"] = time.perf_counter() - start_time - seconds.total()


class Commands:
    """The workloads are shorter than those that `compile: auto` compiles for, so compilation is set explicitly."""

    def __init__(self, checkpoint: Path, workload: Workload, directory: Path, should_compile: bool) -> None:
        self.checkpoint = checkpoint
        self.workload = workload
        self.run = directory / "run"
        self.cache = directory / "cache"
        self.should_compile = should_compile
        os.environ["VISGAIN_CACHE"] = str(self.cache)

    def clear_cache(self) -> None:
        for kind in ("scores", "blurs", "features", "answers"):
            remove(self.cache / kind)

    def time_scoring(self, records: list[Record], settings: dict[str, Any]) -> Timing:
        """From an empty cache, with ingest and blur."""
        self.clear_cache()
        remove(self.run)
        data = self.workload.write_records(records)
        settings = {"score.compile": self.should_compile, **settings}
        with time_operation() as seconds:
            visgain.score(data, None, self.run, model=self.checkpoint, settings=settings)
        return Timing(len(records) / seconds["work"], seconds["compiling"])

    def time_unshared_scoring(self, records: list[Record]) -> Timing:
        """visgain with nothing to share: each record has its own copy of its image, which differs after its end."""
        copies = []
        for index, record in enumerate(records):
            path = record.image.with_stem(f"copy-{index}")
            path.write_bytes(record.image.read_bytes() + str(index).encode())
            copies.append(Record(path, record.question, record.answer))
        return self.time_scoring(copies, {"score.feature_budget_gb": 0})

    def time_host_pipeline(self, records: list[Record]) -> Timing:
        """The rate at which the host could feed an infinitely fast device."""

        def skip_model(features: Any, batch: list[PreparedRecord]) -> HostCopy:
            return HostCopy(torch.zeros(2 * sum(len(record.tokens.places) for record in batch)))

        with patch("visgain.scoring.engine.score_batch", skip_model):
            return self.time_scoring(records, {"score.compile": False})

    def read_gains(self, record_count: int) -> list[float]:
        scores = pl.read_parquet(self.run / "scores.parquet", n_rows=record_count, glob=False)
        return scores["gains"].explode().to_list()

    def time_training(self, record_count: int) -> Timing:
        """LoRA on a random part of the last run, with all answer tokens and no saved features, as the stock loop."""
        self.clear_cache()
        scored_count = pl.scan_parquet(self.run / "scores.parquet", glob=False).select(pl.len()).collect().item()
        visgain.select(self.run, arm="random", keep=record_count / scored_count)
        settings = {"train.compile": self.should_compile}
        with patch("visgain.training.train.save_model"), time_operation() as seconds:
            result = visgain.train(self.run, arm="random", method="lora", overwrite=True, settings=settings)
        return Timing(result["records"] / seconds["work"], seconds["compiling"])

    def time_generation(self, questions: list[Record], token_count: int) -> Timing:
        """From an empty cache, with reading the images and grading."""
        self.clear_cache()
        data = self.workload.write_questions(questions)
        settings = {"generate.compile": self.should_compile}
        with time_operation() as seconds:
            out = self.run / "evaluation"
            visgain.eval(self.checkpoint, "pope", data, out=out, max_new_tokens=token_count, settings=settings)
        answers = pl.read_parquet(list(self.cache.glob("answers/*/*.parquet")), glob=False)
        return Timing(answers["tokens"].to_numpy().sum() / seconds["work"], seconds["compiling"])
