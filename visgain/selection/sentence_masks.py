"""From the sentences that fail their test to a selection's `masked_sentences`, and from those to token flags."""

from dataclasses import replace

import numpy as np
import polars as pl

from visgain.selection.answer_tokens import compute_start_offsets
from visgain.selection.evidence import Evidence, build_reason

SPAN_FIELDS = "turn", "start", "end", "first_token", "token_count"
MASKED_SENTENCES_TYPE = pl.List(
    pl.Struct({**dict.fromkeys(SPAN_FIELDS, pl.Int32), "gain": pl.Float32, "reason": pl.String})
)


def count_masked_tokens(evidence: Evidence) -> np.ndarray:
    """Return the count for each record."""
    rows, token_counts = evidence.sentences.drop_nulls("reason").select("row", "token_count")
    return np.bincount(rows, token_counts, len(evidence.records)).astype(np.int64)


def fail_empty_records(evidence: Evidence) -> Evidence:
    """A record whose sentences all fail takes over the first one's reason, so no kept record is without loss."""
    is_empty = pl.Series(count_masked_tokens(evidence) == evidence.records["token_count"].to_numpy())
    sentences = evidence.sentences
    first_reasons = sentences.filter(pl.col("first_token") == 0).select("position", first_reason="reason")
    records = evidence.records.join(first_reasons, "position", "left", maintain_order="left")
    records = records.with_columns(reason=pl.coalesce("reason", pl.when(is_empty).then("first_reason")))
    sentences = sentences.with_columns(reason=pl.when(~is_empty.gather(sentences["row"])).then("reason"))
    return replace(evidence, records=records.drop("first_reason"), sentences=sentences)


def shuffle_masks(evidence: Evidence, record_reasons: pl.Series, seed: int) -> Evidence:
    """The control: mask random sentences, with as many tokens as were dropped or masked, to within one sentence."""
    sentences = evidence.sentences
    token_counts = sentences["token_count"].to_numpy()
    is_removed = record_reasons.is_not_null().gather(sentences["row"]) | sentences["reason"].is_not_null()
    order = np.random.default_rng([seed, 2]).permutation(len(sentences))
    is_drawn = np.empty(len(sentences), bool)
    is_drawn[order] = token_counts[order].cumsum() <= token_counts[is_removed].sum()
    records = evidence.records.with_columns(reason=pl.when(False).then("reason"))
    sentences = sentences.with_columns(reason=pl.when(pl.Series(is_drawn)).then(build_reason("random")))
    return fail_empty_records(replace(evidence, records=records, sentences=sentences))


def attach_masked_sentences(selection: pl.DataFrame, evidence: Evidence | None) -> pl.DataFrame:
    """Add the column `masked_sentences`, which is null for a record that has none or is dropped."""
    if evidence is None:
        return selection.with_columns(masked_sentences=pl.lit(None, MASKED_SENTENCES_TYPE))
    masked = evidence.sentences.drop_nulls("reason")
    masked = masked.filter(selection["kept"].gather(masked["row"]))
    fields = pl.struct(*SPAN_FIELDS, "gain", pl.col("reason").cast(pl.String))
    by_record = masked.group_by("position").agg(masked_sentences=fields)
    return selection.join(by_record, "position", "left", maintain_order="left")


def flag_masked_tokens(masked_sentences: pl.Series, token_counts: np.ndarray) -> np.ndarray:
    """Return a flag for each token of the records, which have `token_counts` tokens."""
    spans = pl.DataFrame({"offset": compute_start_offsets(token_counts), "span": masked_sentences})
    spans = spans.explode("span").drop_nulls().unnest("span")
    indices = spans.select(pl.int_ranges("token_count") + pl.col("offset") + pl.col("first_token")).to_series()
    flags = np.zeros(token_counts.sum(), bool)
    flags[indices.explode().drop_nulls().to_numpy()] = True
    return flags
