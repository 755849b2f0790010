"""VisNec's clusters: k-means over sentence embeddings of each record's first question."""

import warnings
from collections.abc import Iterator
from itertools import batched

import numpy as np
import polars as pl
import torch
from scipy.cluster.vq import kmeans2, vq
from transformers import AutoModel, AutoTokenizer, logging

from visgain.data.records import MARKER
from visgain.loops import progress
from visgain.models.loading import load_weights, pick_device
from visgain.models.preprocessor import from_pretrained
from visgain.run import Run
from visgain.settings import Arm, model_named
from visgain.tables import scan_table

MAX_FITTED_RECORDS = 50_000
BATCH_QUESTIONS = 256
MAX_QUESTION_TOKENS = 256
KMEANS_ITERATIONS = 30


class QuestionEncoder:
    def __init__(self, name: str) -> None:
        logging.disable_progress_bar()
        settings = model_named(name)
        self.tokenizer = from_pretrained(AutoTokenizer, settings)
        self.model = load_weights(AutoModel, settings, dtype=torch.float32).to(pick_device(settings)[0]).eval()

    @torch.inference_mode()
    def embed_batches(self, questions: pl.Series) -> Iterator[np.ndarray]:
        """Yield mean-pooled unit vectors as [batch, hidden_size]."""
        max_length = min(MAX_QUESTION_TOKENS, self.model.config.max_position_embeddings)
        for batch in batched(progress(questions, "embed", "questions", len(questions)), BATCH_QUESTIONS):
            inputs = self.tokenizer(
                list(batch), padding=True, truncation=True, max_length=max_length, return_tensors="pt"
            ).to(self.model.device)
            sums = (self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            yield torch.nn.functional.normalize(sums).cpu().numpy()


def cluster_questions(run: Run, positions: pl.Series, arm: Arm) -> np.ndarray:
    """Return the cluster of each record in `positions`, which ascend. Each distinct question is embedded once."""
    user_texts = pl.col("turns").list.filter(pl.element().struct["role"] == "user")
    question = user_texts.list.first().struct["text"].str.replace_all(MARKER, " ", literal=True).str.strip_chars()
    selected = scan_table(run.records).filter(pl.col("position").is_in(positions.implode()))
    questions = selected.select(question=question).collect(engine="streaming")
    distinct = questions.unique().sort(pl.col("question").str.len_bytes(), "question")  # for little padding
    indices = questions.join(distinct.with_row_index(), "question", maintain_order="left")["index"].to_numpy()

    rng = np.random.default_rng(arm.seed)
    fitted, repeats = np.unique(rng.permutation(indices)[:MAX_FITTED_RECORDS], return_inverse=True)
    encoder = QuestionEncoder(arm.question_encoder)
    embeddings = np.concatenate(list(encoder.embed_batches(distinct["question"].gather(fitted))))
    cluster_count = min(arm.clusters, len(np.unique(embeddings, axis=0)))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster does no harm
        centroids, _ = kmeans2(embeddings[repeats], cluster_count, KMEANS_ITERATIONS, minit="++", rng=rng)

    clusters = np.empty(len(distinct), np.int32)
    clusters[fitted] = vq(embeddings, centroids)[0]
    if len(remaining := np.setdiff1d(np.arange(len(distinct)), fitted)):
        batches = encoder.embed_batches(distinct["question"].gather(remaining))
        clusters[remaining] = np.concatenate([vq(batch, centroids)[0] for batch in batches])
    return clusters[indices]
