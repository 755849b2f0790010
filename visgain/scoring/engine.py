"""Token gains, with each image encoded once and shared prefixes computed once.

Workers preprocess ahead of the model. The compute thread only queues kernels, and reads each result one batch late.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import Protocol

import cachetools
import numpy as np
import torch

from visgain.data.records import Turn
from visgain.errors import VisgainError
from visgain.loops import batch_by_size, map_ahead
from visgain.models.chat import Tokens
from visgain.models.features import Features
from visgain.models.forward import NOT_FINITE, Row, token_losses
from visgain.models.memory import shrinking
from visgain.models.packing import BATCH_TOKENS
from visgain.models.process_pool import ProcessPool
from visgain.models.transfer import HostCopy
from visgain.models.views import View
from visgain.models.vlm import Vlm
from visgain.scoring.preprocessing import EncodedImage, GroupInput, GroupPreprocessor, PreprocessedGroup

CHUNKS_AHEAD = {"cpu": 4, "cuda": 32}  # a GPU must find its next batch ready
CHUNK_PIXELS = {"cpu": 1, "cuda": 1_500_000}  # in the images of one chunk of groups, which a worker takes at once
PIXELS_PER_RECORD = 10_000  # about what tokenizing a record costs
PENDING_BATCHES = {"cpu": 0, "cuda": 1}  # whose results are not read until the next batch is queued
MAX_KEYS_PER_TOKEN = 4  # flash attention gathers each sequence's keys, so a long shared prefix needs memory too
NARROW_HIDDEN_SIZE = 1024
GROUP_RECORDS = 256
RECENT_IMAGES = 16


class ImageStore(Protocol):
    def read(self, key: str) -> bytes: ...

    def size(self, key: str) -> tuple[int, int]: ...


@dataclass(eq=False)
class Job:
    key: str
    turns: list[Turn]
    images: list[str]


@dataclass
class Result:
    job: Job
    reason: str | None = None  # why the record is rejected
    tokens: Tokens | None = None
    gains: np.ndarray | None = None  # None for a text-only record
    losses: np.ndarray | None = None  # with the real images


@dataclass
class PreparedRecord:
    job: Job
    tokens: Tokens
    real: list[View]
    reference: list[View]


@dataclass
class Batch:
    """Records, and about how long their packed row is. A leading image counts once however many records show it."""

    counts_keys: bool
    records: list[PreparedRecord] = field(default_factory=list)
    leading_views: set[View] = field(default_factory=set)
    token_count: int = 0
    key_count: int = 0

    def count_with(self, records: list[PreparedRecord]) -> tuple[int, int]:
        """Return `token_count` and `key_count` as they would be with `records` added."""
        new_views = {view for record in records for view in (record.real[0], record.reference[0])} - self.leading_views
        key_count = 2 * sum(len(record.tokens.ids) for record in records)
        leading_count = 2 * sum(len(record.real[0].token_ids) for record in records)
        token_count = key_count - leading_count + sum(len(view.token_ids) for view in new_views)
        return self.token_count + token_count, self.key_count + key_count

    def has_capacity(self, records: list[PreparedRecord], max_tokens: int) -> bool:
        token_count, key_count = self.count_with(records)
        fits_keys = not self.counts_keys or key_count <= MAX_KEYS_PER_TOKEN * max_tokens
        return not self.records or (token_count <= max_tokens and fits_keys)

    def add_record(self, record: PreparedRecord) -> None:
        self.token_count, self.key_count = self.count_with([record])
        self.leading_views.update((record.real[0], record.reference[0]))
        self.records.append(record)


class ScoringEngine:
    """With `process_count`, worker processes preprocess, and otherwise threads."""

    def __init__(self, features: Features, batch_tokens: int | None = None, process_count: int = 0) -> None:
        self.features = features
        self.vlm = features.vlm
        self.device_type = self.vlm.device.type
        self.batch_tokens = batch_tokens or get_default_batch_tokens(self.vlm)
        self.preprocess: Callable[[Sequence[GroupInput]], list[PreprocessedGroup]] = GroupPreprocessor(features)
        if process_count:
            self.preprocess = ProcessPool(self.preprocess, process_count, pin_memory=self.device_type == "cuda")

    def score_jobs(self, jobs: Iterable[Job], images: ImageStore, blurred: ImageStore | None) -> Iterator[Result]:
        """Yield a result for each job, in no set order. Without `blurred`, the reference is grey.

        Any order of jobs is correct, and those of one image together is fast.
        """
        remaining = iter(jobs)
        in_flight: dict[Job, None] = {}

        def iter_unfinished() -> Iterator[Job]:
            yield from list(in_flight)
            for job in remaining:
                in_flight[job] = None
                yield job

        def score_with_budget(batch_tokens: int) -> Iterator[Result]:
            self.batch_tokens = batch_tokens
            return self.score_groups(self.prepare_groups(iter_unfinished(), images, blurred))

        for result in shrinking(score_with_budget, self.batch_tokens, "score.batch_tokens"):
            del in_flight[result.job]
            yield result
        self.features.flush()

    def prepare_groups(
        self, jobs: Iterable[Job], images: ImageStore, blurred: ImageStore | None
    ) -> Iterator[list[PreparedRecord | Result]]:
        """Yield each group of consecutive jobs with the same images. A job that needs no model comes as its result."""

        def estimate_pixels(group: Sequence[Job]) -> int:
            sizes = map(images.size, group[0].images)
            return sum(width * height for width, height in sizes) + PIXELS_PER_RECORD * len(group)

        def read_image(key: str) -> EncodedImage:
            return EncodedImage(key, images.read(key), images.size(key), blurred.read(key) if blurred else None)

        def preprocess_chunk(chunk: list[Sequence[Job]]) -> Iterable[tuple[Sequence[Job], PreprocessedGroup]]:
            inputs = [(list(map(read_image, group[0].images)), [job.turns for job in group]) for group in chunk]
            return zip(chunk, self.preprocess(inputs), strict=True)

        # Equal views must be one object, which is then encoded and packed once.
        real_views: cachetools.LRUCache = cachetools.LRUCache(RECENT_IMAGES)
        reference_views: cachetools.LRUCache = cachetools.LRUCache(RECENT_IMAGES)
        chunks = batch_by_size(group_by_images(jobs), CHUNK_PIXELS[self.device_type], estimate_pixels)
        for chunk in map_ahead(preprocess_chunk, chunks, CHUNKS_AHEAD[self.device_type]):
            for group, preprocessed in chunk:
                keyed_views = zip(group[0].images, preprocessed.views, strict=False)
                real = [real_views.setdefault(key, pair.real) for key, pair in keyed_views]
                reference = [
                    reference_views.setdefault(pair.reference_key, pair.reference) for pair in preprocessed.views
                ]
                yield [
                    build_record(job, tokens, real, reference)
                    for job, tokens in zip(group, preprocessed.conversations, strict=True)
                ]

    def score_groups(self, groups: Iterable[list[PreparedRecord | Result]]) -> Iterator[Result]:
        pending: deque[tuple[list[PreparedRecord], HostCopy]] = deque()
        batch = Batch(self.vlm.has_flash_attention)

        def submit_batch(max_pending: int) -> Iterator[Result]:
            nonlocal batch
            if batch.records:
                pending.append((batch.records, score_batch(self.features, batch.records)))
                batch = Batch(self.vlm.has_flash_attention)
            while len(pending) > max_pending:
                yield from read_results(*pending.popleft())

        for group in groups:
            yield from (item for item in group if isinstance(item, Result))
            records = [item for item in group if isinstance(item, PreparedRecord)]
            # Start a new batch rather than split an image's records, which would compute their prefix twice.
            if not batch.has_capacity(records, self.batch_tokens):
                yield from submit_batch(PENDING_BATCHES[self.device_type])
            for record in records:
                if not batch.has_capacity([record], self.batch_tokens):
                    yield from submit_batch(PENDING_BATCHES[self.device_type])
                batch.add_record(record)
        yield from submit_batch(0)


def get_default_batch_tokens(vlm: Vlm) -> int:
    """A narrow model's kernels are so short that a GPU would wait for the host to queue them."""
    is_narrow = vlm.device.type == "cuda" and vlm.config.get_text_config().hidden_size <= NARROW_HIDDEN_SIZE
    return BATCH_TOKENS[vlm.device.type] * (2 if is_narrow else 1)


def group_by_images(jobs: Iterable[Job]) -> Iterator[Sequence[Job]]:
    for _, same_images in groupby(jobs, key=lambda job: job.images):
        yield from batched(same_images, GROUP_RECORDS)


def build_record(job: Job, tokens: Tokens | str, real: list[View], reference: list[View]) -> PreparedRecord | Result:
    if isinstance(tokens, str):
        return Result(job, reason=tokens)
    return PreparedRecord(job, tokens, real, reference) if real else Result(job, tokens=tokens)


@torch.no_grad()
def score_batch(features: Features, records: list[PreparedRecord]) -> HostCopy:
    """Queue both passes, and return the losses of all answer tokens with the real images and then the references."""
    rows = [Row(record.tokens, record.real, record.tokens.places) for record in records]
    rows += [Row(record.tokens, record.reference, record.tokens.places) for record in records]
    features.encode(view for row in rows for view in row.shown)
    return HostCopy(token_losses(features.vlm, rows))


def read_results(records: list[PreparedRecord], losses: HostCopy) -> list[Result]:
    real_losses, reference_losses = losses.wait_for_result().numpy().reshape(2, -1)
    gains = reference_losses - real_losses
    if not np.isfinite(gains).all():
        raise VisgainError(NOT_FINITE)
    ends = np.cumsum([len(record.tokens.places) for record in records])[:-1]
    by_record = zip(records, np.split(gains, ends), np.split(real_losses.copy(), ends), strict=True)
    return [Result(record.job, None, record.tokens, *values) for record, *values in by_record]
