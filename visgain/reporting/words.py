"""The mean gain of each word in the answers."""

import numpy as np
import polars as pl

from visgain.run import Run
from visgain.selection.answer_tokens import AnswerTokens, classify_characters, is_word_character, map_answer_tokens

LONGEST_WORD = 40


def read_word_gains(run: Run) -> pl.DataFrame:
    """Return `word`, `count` and `gain`: the mean over its occurrences of the sum over its tokens."""
    words = pl.DataFrame(schema={"word": pl.String, "count": pl.Int64, "gain": pl.Float64})
    pending: list[pl.DataFrame] = []
    for batch_words in map_answer_tokens(sum_word_gains, run, ["gains"]):
        pending.append(batch_words)
        if sum(map(len, pending)) > 4 * len(words):  # so that a large vocabulary is not summed for every batch
            words, pending = summed([words, *pending]), []
    return summed([words, *pending]).with_columns(pl.col("gain") / pl.col("count"))


def summed(words: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(words).group_by("word").sum()


def sum_word_gains(tokens: AnswerTokens) -> pl.DataFrame:
    is_text = ~tokens.get_column("stops")
    return word_gains(tokens.text, *(values[is_text] for values in (*tokens.spans, tokens.get_column("gains"))))


def word_gains(text: str, starts: np.ndarray, ends: np.ndarray, gains: np.ndarray) -> pl.DataFrame:
    """A token counts for the first word that it overlaps."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    inside = classify_characters(codes, is_word_character)
    inside[1:-1] |= ((codes[1:-1] == ord("'")) | (codes[1:-1] == 0x2019)) & inside[:-2] & inside[2:]  # as in "don't"
    word_starts, word_ends = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2).T
    word = np.searchsorted(word_ends, starts, "right")
    overlaps = np.append(word_starts, len(codes) + 1)[word] < ends
    spaced = np.where(inside, codes, np.uint32(ord(" "))).tobytes().decode("utf-32-le")
    table = pl.DataFrame(
        {
            "word": pl.Series([spaced]).str.split(" ").explode().replace("", None).drop_nulls(),
            "count": np.bincount(word[overlaps], minlength=len(word_starts)).clip(max=1),
            "gain": np.bincount(word[overlaps], gains[overlaps], len(word_starts)).astype(np.float64),
        }
    )
    counted = summed([table.filter(pl.col("count") > 0)])
    return counted.filter(pl.col("word").str.len_chars() <= LONGEST_WORD).with_columns(
        pl.col("word").str.to_lowercase()
    )


def extreme_words(words: pl.DataFrame, most: int = 15) -> tuple[int, list[dict], list[dict]]:
    """The least count for a word to be ranked, and those that gain most and least. Rare ones would be noise."""
    least_count = min(max(int(words["count"].sum()) // 5000, 3), 200)
    ranked = words.filter(pl.col("count") >= least_count).sort(-pl.col("gain").round(9), "word")
    top = ranked.head(min(most, (len(ranked) + 1) // 2))
    return least_count, top.to_dicts(), ranked.slice(len(top)).tail(most).reverse().to_dicts()
