"""Time scoring, training and generation beside stock transformers, and fail if the gains differ beyond rounding."""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from benchmarks.gpu.architectures import ARCHITECTURES, save_checkpoint
from benchmarks.gpu.commands import Commands, Timing
from benchmarks.gpu.stock import StockModel
from benchmarks.gpu.workload import Record, Workload
from visgain.data.blur import make_reference
from visgain.models.image_options import build_image_processor
from visgain.models.loading import pick_device
from visgain.settings import GenerateSettings, ModelSettings, Reference

TASKS = "score", "grey", "unshared", "train", "generate"
REFERENCES: tuple[Reference, ...] = "blur", "grey"
PARITY_RECORDS = 8  # that are also scored in float32
NEW_TOKENS = 128
QUESTION_BATCHES = 8


def report_timing(label: str, unit: str, measure: Callable[[], Timing | float], baseline: float | None = None) -> float:
    gc.collect()
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    result = measure()
    timing = result if isinstance(result, Timing) else Timing(result)
    parts = [f"  {label}: {timing.rate:.1f} {unit}/s"]
    if baseline:
        parts.append(f"{timing.rate / baseline:.2f}x stock")
    if has_gpu:
        parts.append(f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    if timing.compile_seconds >= 0.5:
        parts.append(f"compiled in {timing.compile_seconds:.0f} s")
    print(*parts, sep=", ", flush=True)
    return timing.rate


def compute_stock_gains(stock: StockModel, records: list[Record]) -> dict[str, np.ndarray]:
    """With visgain's pixels: its references, resized by Pillow. The timed loops keep the stock backend."""
    image_processor = build_image_processor(stock.model.config, stock.processor.image_processor, {})
    with patch.object(stock.processor, "image_processor", image_processor):
        batches = {kind: stock.collate(partial(make_reference, kind=kind), records) for kind in REFERENCES}
    return {kind: stock.compute_gains(batch).cpu().numpy() for kind, batch in batches.items()}


def compare_architecture(name: str, args: argparse.Namespace, directory: Path) -> bool:
    """Return whether visgain's gains are about as near to float32's as the stock loop's are."""
    architecture = ARCHITECTURES[name]
    device, dtype = pick_device(ModelSettings())
    checkpoint = directory / "model"
    save_checkpoint(architecture, checkpoint, device, dtype)
    workload = Workload(directory / "data", args.records or architecture.record_count, architecture.vocabulary_size)
    records = workload.records
    quarter = records[: len(records) // 4]
    batch_size = GenerateSettings().batch_size
    questions = workload.sample_questions(QUESTION_BATCHES * batch_size)
    print(f"{name}, {len(records):,} records", flush=True)

    float32_gains = compute_stock_gains(StockModel(checkpoint, device, torch.float32), records[:PARITY_RECORDS])
    stock = StockModel(checkpoint, device, dtype)
    stock_gains = compute_stock_gains(stock, records[:PARITY_RECORDS])
    stock_batch_size = args.stock_batch_size or architecture.stock_batch_size
    stock_tasks = {
        "score": ("records", partial(stock.time_scoring, quarter, stock_batch_size)),
        "generate": ("tokens", partial(stock.time_generation, questions[:batch_size], NEW_TOKENS)),
        "train": ("records", partial(stock.time_training, quarter[: len(quarter) // 2], stock_batch_size // 2)),
    }
    baselines = {task: report_timing(f"stock {task}", *stock_tasks[task]) for task in stock_tasks if task in args.tasks}
    del stock, stock_tasks

    commands = Commands(checkpoint, workload, directory, should_compile=device.type == "cuda" and not args.eager)
    is_accurate = True

    def time_scoring(label: str, reference: Reference, settings: dict[str, Any]) -> bool:
        measure = partial(commands.time_scoring, records, {"score.reference": reference, **settings})
        report_timing(label, "records", measure, baselines.get("score"))
        expected = float32_gains[reference]
        error = np.abs(commands.read_gains(PARITY_RECORDS) - expected).mean()
        stock_error = np.abs(stock_gains[reference] - expected).mean()
        size = np.abs(expected).mean()
        print(
            f"    gains of mean size {size:.3f} differ from float32's by {error:.4f}, and stock's by {stock_error:.4f}"
        )
        return bool(error <= max(2 * stock_error, 0.001 * size))

    if "score" in args.tasks or "train" in args.tasks:
        is_accurate &= time_scoring("score", "blur", {})
    if "train" in args.tasks:
        report_timing("train", "records", partial(commands.time_training, len(quarter)), baselines["train"])
    if "grey" in args.tasks:
        is_accurate &= time_scoring("score with grey", "grey", {})
    if "unshared" in args.tasks:
        measure = partial(commands.time_unshared_scoring, quarter)
        report_timing("score with nothing shared", "records", measure, baselines.get("score"))
    if "generate" in args.tasks:
        measure = partial(commands.time_generation, questions, NEW_TOKENS)
        report_timing("generate", "tokens", measure, baselines["generate"])
    if "host" in args.tasks:
        report_timing("score with no model work", "records", partial(commands.time_host_pipeline, records))
    if "float8" in args.tasks:
        time_scoring("score in FP8", "blur", {"model.dtype": "float8"})
    return is_accurate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES)[:-1])
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, "host", "float8"], default=TASKS)
    parser.add_argument("--records", type=int, help="by default, about 20 seconds of scoring on an H100")
    parser.add_argument("--stock-batch-size", type=int)
    parser.add_argument("--eager", action="store_true", help="time visgain without compilation, as for a short job")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}")
    inaccurate = []
    for name in args.architectures:
        with tempfile.TemporaryDirectory() as directory:
            if not compare_architecture(name, args, Path(directory)):
                inaccurate.append(name)
        torch.compiler.reset()  # or the next architecture's widths would be compiled as dynamic
    if inaccurate:
        sys.exit(f"visgain's gains are further from float32's than rounding explains, for {', '.join(inaccurate)}")


if __name__ == "__main__":
    main()
