"""Training, and the whole job of scoring, selecting and training, beside a stock Trainer, in one run."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
from transformers import AutoModelForImageTextToText, AutoProcessor, PrinterCallback, Trainer, TrainingArguments

import visgain
from visgain.exporting.collator import Collator
from visgain.models.loading import load_vlm
from visgain.settings import ModelSettings


def stock_seconds(exported: Path, model_name: str, batch_size: int, micro_batch_size: int, epochs: int) -> float:
    """With the same weights tuned, and saved at the end as ours are."""
    records = datasets.load_dataset(str(exported), split="train", cache_dir=str(exported / ".cache"))
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype="float32")
    model.get_encoder("image").requires_grad_(False)
    collator = Collator(AutoProcessor.from_pretrained(exported / "processor"))
    arguments = TrainingArguments(
        str(exported.parent / "stock"),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=batch_size // micro_batch_size,
        num_train_epochs=epochs,
        learning_rate=2e-5,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=True,
    )
    trainer, started = Trainer(model, arguments, collator, records), time.perf_counter()
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
    return time.perf_counter() - started


def our_seconds(run: Path, model: ModelSettings, settings: dict[str, Any]) -> float:
    with patch("visgain.training.train.load_vlm", return_value=load_vlm(model)):
        started = time.perf_counter()
        visgain.train(run, settings=settings)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    model = ModelSettings(name=args.model, device="cpu")
    settings = {"model.device": "cpu", "train.batch_size": args.batch_size, "train.epochs": args.epochs}
    with tempfile.TemporaryDirectory() as folder:
        scratch, run = Path(folder), Path(folder, "run")
        os.environ["VISGAIN_CACHE"] = str(scratch / "cache")
        scoring = visgain.score(args.records, args.images, run, model=args.model, settings={"model.device": "cpu"})
        started = time.perf_counter()
        selected = visgain.select(run, settings={"arms.vig.records": "vig"})
        choosing = scoring["seconds"] + time.perf_counter() - started
        print("{records_kept} of {records_total} records, {tokens_active} of {tokens_total} tokens".format(**selected))
        warm = our_seconds(run, model, settings)
        os.environ["VISGAIN_CACHE"] = str(scratch / "empty cache")
        cold = our_seconds(run, model, settings)

        def stock(arm: str, micro_batch_size: int) -> float:
            if not (scratch / arm).exists():
                visgain.export(run, "hf", scratch / arm, arm=arm)
            seconds = stock_seconds(scratch / arm, args.model, args.batch_size, micro_batch_size, args.epochs)
            print(f"Trainer on the arm {arm}, in passes of {micro_batch_size}: {seconds:.1f} s", flush=True)
            return seconds

        masked, best_size = min((stock("vig", size), size) for size in (1, 4))
        print(f"visgain with the features left by scoring: {warm:.1f} s, {masked / warm:.2f}x")
        print(f"visgain with no features saved: {cold:.1f} s, {masked / cold:.2f}x", flush=True)
        everything = stock("full", best_size)
        print(f"score and select: {choosing:.1f} s; with training {choosing + warm:.1f} s, ", end="")
        print(f"{everything / (choosing + warm):.2f}x the speed of Trainer on all the data")


if __name__ == "__main__":
    main()
