"""The optimiser's steps. Each gives the same update however its records are shared among ranks and passes.

transformers' Trainer is not used: it repeats records to fill the last step of uneven ranks, and can't take a step
again in smaller passes.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed

from visgain.errors import VisgainError
from visgain.models.compile_check import compile_with_check, should_compile
from visgain.models.forward import Row
from visgain.models.memory import shrinking
from visgain.models.vlm import Vlm
from visgain.settings import TrainSettings
from visgain.training.examples import Examples
from visgain.training.loss import MaskedLoss, filler, probe_gradient
from visgain.training.ranks import Ranks
from visgain.training.weights import shard, tuned, whole, widen

LEARNING_RATES = {"full": 2e-5, "lora": 2e-4, "projector": 1e-3}  # LLaVA-1.5's
MOST_GRADIENT = 1.0
MICRO_BATCH_SIZE = 4
GPU_MICRO_BATCH_TOKENS = 4096
TRAINING_WORK_PER_RECORD = 2  # relative to scoring, in the time that compiling saves
NEEDS_MEMORY = "Set train.gradient_checkpointing, use train.method lora, or train.parallel fsdp on several GPUs"


class Tuner:
    def __init__(self, vlm: Vlm, examples: Examples, settings: TrainSettings, seed: int, ranks: Ranks) -> None:
        self.vlm, self.examples, self.settings, self.seed, self.ranks = vlm, examples, settings, seed, ranks
        self.steps = examples.steps(settings.batch_size, settings.epochs, seed)
        self.losses: list[float] = []
        self.is_sharded = settings.parallel == "fsdp" and ranks.count > 1
        self.is_replicated = ranks.count > 1 and not self.is_sharded
        self.micro_batch_limit = get_micro_batch_limit(settings, vlm.device)
        self.loss: Any = MaskedLoss(vlm).train()
        text = {*vlm.language_model.parameters(), *vlm.model.get_output_embeddings().parameters()}
        self.projector = [name for name, weight in tuned(vlm.model).items() if weight not in text]
        if self.is_sharded:
            shard(self.loss, vlm, ranks.count)
        else:
            widen(self.loss)
            work = TRAINING_WORK_PER_RECORD * len(examples) * settings.epochs / ranks.count
            if vlm.has_flash_attention and should_compile(vlm, settings.compile, work):
                compile_with_check(vlm, partial(probe_gradient, self.projector))
            self.loss = ranks.accelerator.prepare_model(self.loss, False) if ranks.accelerator else self.loss
        self.weights = tuned(vlm.model)
        self.optimizer = torch.optim.AdamW(self.weights.values(), weight_decay=0, fused=True)

    def run(self) -> Iterator[float]:
        """Takes the steps that are left, and gives each one's loss."""
        setting_name, limit = self.micro_batch_limit
        if self.is_sharded:  # a rank can't leave a pass that the others are in: see `launch`
            return self.in_passes_of(limit)
        return shrinking(self.in_passes_of, limit, setting_name, NEEDS_MEMORY)

    def in_passes_of(self, limit: int) -> Iterator[float]:
        """`limit` counts records or tokens, by `micro_batch_limit`."""
        ranks = self.ranks
        max_tokens = limit if self.micro_batch_limit[0] == "train.micro_batch_tokens" else None
        max_records = MICRO_BATCH_SIZE if max_tokens else limit
        remaining_steps = self.steps[len(self.losses) :]
        shares = (self.examples.share(step, ranks.index, ranks.count, max_records) for step in remaining_steps)
        for passes in self.examples.passes(shares, len(self.losses), max_tokens):
            self.optimizer.zero_grad(set_to_none=not self.is_replicated)  # DDP's gradients lie in its own buffers
            # For dropout, which then needs no state in a checkpoint.
            set_seed(int(np.random.SeedSequence([self.seed, len(self.losses), ranks.index]).generate_state(1)[0]))
            own = self.add_gradients(passes)
            try:
                self.losses.append(self.update(*own))
            except torch.OutOfMemoryError:  # smaller passes would not help, and the other ranks have gone on
                raise VisgainError(f"the optimiser does not fit on the device. {NEEDS_MEMORY}") from None
            yield self.losses[-1]

    def add_gradients(self, passes: Iterable[list[Row]]) -> tuple[float, int]:
        """Of this rank's summed loss. Returns that sum, and its count of tokens."""
        total, tokens = torch.zeros((), device=self.vlm.device), 0
        for rows in passes:
            with getattr(self.loss, "no_sync", nullcontext)():
                if self.is_sharded:  # every rank must gather the same weights, and reduce the same gradients
                    loss = self.loss(rows or [filler(self.vlm)], self.projector) * bool(rows)
                else:
                    loss = self.loss(rows)
                if loss.requires_grad:
                    loss.backward()
            total += loss.detach()
            tokens += sum(len(row.targets) for row in rows)
        return total.item(), tokens

    def update(self, own_total: float, own_tokens: int) -> float:
        """Returns the mean loss over the active tokens of all ranks."""
        if self.is_replicated:
            self.loss([], list(self.weights)).backward()  # the one pass in which DDP averages the gradients
        total, tokens = map(sum, zip(*self.ranks.gather((own_total, own_tokens)), strict=True))
        for weight in self.weights.values():
            if weight.grad is None:  # as it would be among several ranks, so that Adam does the same
                weight.grad = torch.zeros_like(weight)
            weight.grad *= self.ranks.count / max(tokens, 1)
        norm = whole(torch.nn.utils.clip_grad_norm_(self.weights.values(), MOST_GRADIENT))
        if not math.isfinite(total + float(norm)):
            raise VisgainError(
                f"the loss or its gradient is not finite at step {len(self.losses) + 1:,}, so no model was saved: "
                "lower train.learning_rate"
            )
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.settings, len(self.losses), len(self.steps))
        self.optimizer.step()
        return total / max(tokens, 1)


def get_micro_batch_limit(settings: TrainSettings, device: torch.device) -> tuple[str, int]:
    """Return the name of the setting that limits a micro-batch, and its value."""
    defaults_to_tokens = device.type == "cuda" and settings.parallel != "fsdp" and not settings.micro_batch_size
    if settings.micro_batch_tokens or defaults_to_tokens:
        return "train.micro_batch_tokens", settings.micro_batch_tokens or GPU_MICRO_BATCH_TOKENS
    return "train.micro_batch_size", settings.micro_batch_size or MICRO_BATCH_SIZE


def learning_rate(settings: TrainSettings, step: int, steps: int) -> float:
    warm = int(settings.warmup * steps)  # rounded down: a first step at rate 0 would waste a short run
    share = step / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2
    return share * (settings.learning_rate or LEARNING_RATES[settings.method])
