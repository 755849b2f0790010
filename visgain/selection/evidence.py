"""The default rule's tests: which records have a wrong image, and which sentences the image does not support.

The constants were fixed on the development data of docs/evidence.md. Gains and losses are in nats.
"""

from dataclasses import dataclass

import polars as pl

from visgain.run import Run
from visgain.selection.reasons import REASONS
from visgain.selection.sentences import NO, YES, measure_sentences

MIN_GROUP_SIZE = 20  # a source with fewer records or sentences takes its statistics from all sources
MAX_FAILURE_RATIO = 1.5  # of failed to clearly supported items in a group, beyond which the scorer is not trusted

NEGATIVE_GAIN_WEIGHT = 0.25
MIN_NEGATIVE_GAIN = 0.1  # with less, the image changes nothing, which is no evidence against it
NOISE_MULTIPLE = 1.7
NOISE_MARGIN = 4.5  # divided by the square root of the record's token count

LOSS_WEIGHT = 0.4
FENCE_WIDTH = 0.8
MAX_MASKED_FRACTION = 0.15
WEAK_GAIN = 0.5
CONFIDENT_LOSS = 0.5
SURPRISING_LOSS = 1.3

REASON_TYPE = pl.Enum(list(REASONS))


@dataclass
class Evidence:
    records: pl.DataFrame  # a row for each row of the scores, with `support` and `reason`
    sentences: pl.DataFrame  # with `reason`, which is null for those that pass, and in a record with a wrong image
    unassessed_count: int  # of the records and answers that fail in a group where the scorer is not trusted


def build_reason(name: str) -> pl.Expr:
    return pl.lit(name, REASON_TYPE)


def add_group_statistics(table: pl.DataFrame, keys: list[str], **statistics: pl.Expr) -> pl.DataFrame:
    """Add `statistics` and `group_size`, over the rows with equal `keys` and `source`, or in all sources."""
    statistics["group_size"] = pl.len()
    by_source = table.group_by(*keys, "source").agg(**statistics)
    pooled = table.group_by(keys or [pl.lit(0).alias("all")]).agg(**statistics)
    small = by_source.filter(pl.col("group_size") < MIN_GROUP_SIZE).select(*keys, "source")
    small = small.join(pooled, keys) if keys else small.join(pooled.drop("all"), how="cross")
    groups = pl.concat([by_source.filter(pl.col("group_size") >= MIN_GROUP_SIZE), small])
    return table.join(groups, [*keys, "source"], maintain_order="left")


def apply_where_trusted(
    table: pl.DataFrame, keys: list[str], reason: pl.Expr, is_supported: pl.Expr
) -> tuple[pl.DataFrame, int]:
    """Add `reason`, and count the rows whose reason is dropped because the scorer fails most of their group."""
    has_failed = pl.col("reason").is_not_null()
    is_reliable = has_failed.sum() <= MAX_FAILURE_RATIO * (is_supported & ~has_failed).sum()
    table = add_group_statistics(table.with_columns(reason=reason), keys, is_reliable=is_reliable)
    is_trusted = pl.col("is_reliable") | (pl.col("group_size") < MIN_GROUP_SIZE)
    unassessed_count = table.select((has_failed & ~is_trusted).sum()).item()
    return table.with_columns(reason=pl.when(is_trusted).then("reason")), unassessed_count


def assess_records(records: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """An unrelated image moves tokens up about as much as down, so the negative gains measure a source's noise."""
    positive, negative, noise = pl.col("positive_gain"), pl.col("negative_gain"), pl.col("noise")
    table = add_group_statistics(records.filter(pl.col("measured_count") > 0), [], noise=negative.median())
    threshold = noise * (NOISE_MULTIPLE - NOISE_MARGIN / pl.col("measured_count").sqrt()).clip(upper_bound=1)
    table = table.drop("group_size").with_columns(support=positive - NEGATIVE_GAIN_WEIGHT * negative - threshold)
    is_wrong = (pl.col("support") < 0) & (negative > pl.max_horizontal(noise / 2, MIN_NEGATIVE_GAIN))
    table, unassessed_count = apply_where_trusted(
        table, [], pl.when(is_wrong).then(build_reason("wrong_image")), is_supported=pl.lit(True)
    )
    results = table.select("position", "support", "reason")
    return records.join(results, "position", "left", maintain_order="left"), unassessed_count


def assess_statements(sentences: pl.DataFrame) -> pl.DataFrame:
    """Flag the low outliers of each source and kind. The fence's width comes from the lower half alone."""
    score = pl.col("gain") - LOSS_WEIGHT * pl.col("loss").fill_null(0)
    lowest, quartile, median = (score.quantile(level, "linear") for level in (MAX_MASKED_FRACTION, 0.25, 0.5))
    spread = (median.clip(upper_bound=WEAK_GAIN) - quartile).clip(lower_bound=0)
    threshold = pl.min_horizontal(quartile - FENCE_WIDTH * spread, lowest, 0)
    is_surprising = (pl.col("loss") * pl.col("measured_count") > SURPRISING_LOSS).fill_null(True)
    is_outlier = (score < pl.col("threshold")) & (pl.col("group_size") >= MIN_GROUP_SIZE)
    is_unsupported = is_outlier & is_surprising & (pl.col("gain") < WEAK_GAIN)
    table = add_group_statistics(sentences, ["kind"], threshold=threshold)
    return table.select("index", reason=pl.when(is_unsupported).then(build_reason("unsupported")))


def assess_verdicts(sentences: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """A "No" that the scorer is merely unsure of stays: those are the corrections of its own habits."""
    gain, loss = pl.col("gain"), pl.col("loss")
    is_contradicted = (gain < 0) & (loss > SURPRISING_LOSS).fill_null(True)
    is_habitual = (pl.col("kind") == YES) & (gain < WEAK_GAIN) & loss.is_between(CONFIDENT_LOSS, SURPRISING_LOSS)
    reason = (
        pl.when(is_contradicted).then(build_reason("contradicted")).when(is_habitual).then(build_reason("habitual_yes"))
    )
    is_supported = (gain >= WEAK_GAIN) | (loss < CONFIDENT_LOSS).fill_null(gain >= 0)
    table, unassessed_count = apply_where_trusted(sentences, ["kind"], reason, is_supported)
    return table.select("index", "reason"), unassessed_count


def assess_run(run: Run, sources: pl.Series) -> Evidence:
    """`sources` has the source's name for each row of the scores."""
    records, sentences = measure_sentences(run)
    records, unassessed_records = assess_records(records.with_columns(source=sources.fill_null("").rank("dense")))
    rows = records["position"].search_sorted(sentences["position"])
    sentences = sentences.with_columns(row=rows)
    candidates = (
        sentences.select("kind", "gain", "loss", "measured_count", source=records["source"].gather(rows))
        .with_row_index()
        .filter(records["reason"].is_null().gather(rows), pl.col("measured_count") > 0)
    )
    is_verdict = pl.col("kind").is_in([YES, NO])
    verdicts, unassessed_verdicts = assess_verdicts(candidates.filter(is_verdict))
    failed = pl.concat([assess_statements(candidates.filter(~is_verdict)).drop_nulls(), verdicts.drop_nulls()])
    reasons = sentences.select(pl.row_index()).join(failed, "index", "left", maintain_order="left")["reason"]
    return Evidence(records, sentences.with_columns(reasons), unassessed_records + unassessed_verdicts)
