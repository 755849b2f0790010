"""The loops that a competent user writes with stock transformers. Loading and warm-up batches are not timed.

Batches are sorted by length and prepared by DataLoader workers, and cuDNN attention is off.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.gpu.workload import Record
from visgain.loops import THREADS

WARMUP_BATCHES = 2
RECORDS_PER_STEP = 128
IGNORED_LABEL = -100

MakeReference = Callable[[Image.Image], Image.Image]
Batch = dict[str, Tensor]


def blur_quickly(image: Image.Image) -> Image.Image:
    """Cheaper than visgain's blur, and close to it."""
    reduced = cv2.blur(np.asarray(image.reduce(8)), (25, 25))
    return Image.fromarray(cv2.resize(reduced, image.size))


class StockModel:
    def __init__(self, checkpoint: Path, device: torch.device, dtype: torch.dtype) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = device
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype, device_map=device)

    def read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def render_record(self, record: Record) -> str:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": record.question}]}]
        if record.answer:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": record.answer}]})
        return self.processor.apply_chat_template(messages, add_generation_prompt=not record.answer)

    def collate(self, make_reference: MakeReference | None, records: list[Record]) -> Batch:
        """With `make_reference`, the batch has each record with its image, and then each with its reference."""
        images = [Image.open(record.image).convert("RGB") for record in records]
        if make_reference:
            images += list(map(make_reference, images))
            records = records * 2
        texts = list(map(self.render_record, records))
        batch = dict(
            self.processor(text=texts, images=[[image] for image in images], padding=True, return_tensors="pt")
        )
        batch["pixel_values"] = batch["pixel_values"].to(self.model.dtype)
        ends = batch["attention_mask"].sum(1, keepdim=True)
        starts = ends - torch.tensor([[len(record.answer.split()) + 1] for record in records])
        columns = torch.arange(batch["input_ids"].shape[1])
        batch["labels"] = batch["input_ids"].where((starts <= columns) & (columns < ends), IGNORED_LABEL)
        if "image_grid_thw" not in batch:  # padding on the right needs no mask, but Qwen takes its positions from it
            del batch["attention_mask"]
        return batch

    def move_batch(self, batch: Batch) -> Batch:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    @torch.inference_mode()
    def compute_gains(self, batch: Batch) -> Tensor:
        """The head runs only at answer positions."""
        labels = batch.pop("labels")[:, 1:]
        rows, columns = (labels != IGNORED_LABEL).nonzero().T
        hidden_states = self.model.model(**self.move_batch(batch), use_cache=False).last_hidden_state[rows, columns]
        logits = self.model.lm_head(hidden_states).float()
        losses = cross_entropy(logits, labels[rows, columns].to(self.device), reduction="none").view(2, -1)
        return losses[1] - losses[0]

    def time_batches(
        self, records: list[Record], batch_size: int, collate: Callable[[list[Record]], Batch], step: Callable[..., Any]
    ) -> float:
        """Return records per second."""
        batches = list(map(list, batched(sorted(records, key=lambda record: len(record.answer)), batch_size)))
        np.random.default_rng(0).shuffle(batches)
        worker_count = max(0, THREADS - 2)
        schedule: Any = batches[-WARMUP_BATCHES:] + batches
        loader = DataLoader(
            schedule,
            batch_size=None,
            collate_fn=collate,
            num_workers=worker_count,
            pin_memory=self.device.type == "cuda",
            multiprocessing_context="fork" if worker_count else None,
        )
        for index, batch in enumerate(loader):
            if index == WARMUP_BATCHES:
                start_time = self.read_clock()
            step(batch)
            if index == len(schedule) - 1:
                end_time = self.read_clock()  # before the workers are shut down
        return len(records) / (end_time - start_time)

    def time_scoring(self, records: list[Record], batch_size: int) -> float:
        return self.time_batches(records, batch_size, partial(self.collate, blur_quickly), self.compute_gains)

    def time_generation(self, questions: list[Record], token_count: int) -> float:
        """Return tokens per second for one batch, whose preprocessing is not timed."""
        batch = self.move_batch(self.collate(None, questions))
        batch["attention_mask"] = torch.ones_like(batch.pop("labels"))  # the prompts have equal lengths
        self.model.generate(**batch, do_sample=False, max_new_tokens=2)
        start_time = self.read_clock()
        self.model.generate(**batch, do_sample=False, min_new_tokens=token_count, max_new_tokens=token_count)
        return len(questions) * token_count / (self.read_clock() - start_time)

    def time_training(self, records: list[Record], batch_size: int) -> float:
        """LoRA of rank 16 on the language model, and the projector. It leaves the model modified."""
        from peft import LoraConfig, get_peft_model

        is_mixed_precision = self.model.dtype == torch.bfloat16
        get_peft_model(self.model, LoraConfig(r=16, target_modules=r".*(language|text)_model.*_proj"))
        for name, weight in self.model.named_parameters():
            if any(part in name for part in ("projector", "connector", "merger")):
                weight.data = weight.data.float()
                weight.requires_grad_(True)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
        record_count = 0

        def train_on_batch(batch: Batch) -> None:
            nonlocal record_count
            with torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed_precision):
                loss = self.model(**self.move_batch(batch), use_cache=False).loss
            loss.backward()
            record_count += batch_size
            if record_count % RECORDS_PER_STEP == 0:
                optimizer.step()
                optimizer.zero_grad()

        self.model.train()
        return self.time_batches(records, batch_size, partial(self.collate, None), train_on_batch)
