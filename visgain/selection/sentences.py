"""Split the scored answers into sentences, and reduce the token gains to a row for each sentence and each record.

Only word tokens are measured: those with a letter or a digit. The gain of a stop, template or punctuation token says
how the scorer prefers its answers formatted.
"""

import numpy as np
import polars as pl

from visgain.run import Run
from visgain.selection.answer_tokens import AnswerTokens, classify_characters, is_word_character, map_answer_tokens

KINDS = ["sentence", "short", "yes", "no"]
SENTENCE, SHORT, YES, NO = range(len(KINDS))
MAX_SHORT_WORD_TOKENS = 4
MAX_TOKEN_WEIGHT = 8.0  # in nats
MIN_TOKEN_WEIGHT = 1e-6
UNCONDITIONAL_TERMINATORS = "\n\u3002\uff01\uff1f\u0964"  # a line break, and the CJK and Devanagari marks
TERMINATORS = ".!?\u061f"  # before whitespace. The last is the Arabic question mark
CLOSING_MARKS = "\"')]*\u201d\u2019"


def find_sentence_ends(code_points: np.ndarray) -> np.ndarray:
    """Return the index of each sentence's last character. A period after a digit is taken for a list marker."""

    def match_any(indices: np.ndarray, characters: str) -> np.ndarray:
        return np.isin(code_points[indices], list(map(ord, characters)))

    marks = np.flatnonzero(np.isin(code_points, list(map(ord, TERMINATORS + UNCONDITIONAL_TERMINATORS))))
    following = np.minimum(marks + 1, len(code_points) - 1)
    following += match_any(following, CLOSING_MARKS)
    is_list_marker = match_any(marks, ".") & match_any(marks - 1, "0123456789")
    is_before_space = classify_characters(code_points[following], str.isspace)
    return marks[match_any(marks, UNCONDITIONAL_TERMINATORS) | (is_before_space & ~is_list_marker)]


def split_sentences(tokens: AnswerTokens) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the word tokens, and of each sentence's first token.

    Any other token belongs to the sentence before it, or at the start of an answer to the first.
    """
    code_points = np.frombuffer(tokens.text.encode("utf-32-le"), np.uint32)
    letters = np.append(np.flatnonzero(classify_characters(code_points, is_word_character)), len(code_points))
    starts, ends = tokens.spans
    first_letters = letters[np.searchsorted(letters, starts)]
    words = np.flatnonzero((first_letters < ends) & ~tokens.get_column("stops"))
    changes_sentence = np.diff(np.searchsorted(find_sentence_ends(code_points), first_letters[words])) > 0
    openers = words[1:][changes_sentence & (np.diff(tokens.text_indices[words]) == 0)]
    return words, np.sort(np.concatenate([tokens.first_tokens, openers]))


def average_by_group(groups: np.ndarray, values: np.ndarray, group_count: int, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each group as float32, or 0 for an empty group."""
    totals = np.bincount(groups, weights, group_count)
    return (np.bincount(groups, values * weights, group_count) / np.where(totals, totals, 1)).astype(np.float32)


def measure_batch(tokens: AnswerTokens) -> tuple[pl.DataFrame, pl.DataFrame]:
    words, first_tokens = split_sentences(tokens)
    sentence_count, record_count = len(first_tokens), len(tokens.positions)
    token_counts = np.diff(first_tokens, append=len(tokens.record_indices))
    sentences = np.repeat(np.arange(sentence_count), token_counts)[words]
    records = tokens.record_indices[words]
    has_losses = "losses" in tokens.scores.schema.names
    gains = tokens.get_column("gains")[words]
    losses = tokens.get_column("losses")[words] if has_losses else np.zeros_like(gains)

    kinds = np.where(np.bincount(sentences, minlength=sentence_count) > MAX_SHORT_WORD_TOKENS, SENTENCE, SHORT)
    is_yes = tokens.match_yes_or_no()
    verdicts = np.searchsorted(first_tokens, tokens.first_tokens[is_yes.is_not_null().to_numpy()])
    kinds[verdicts] = np.where(is_yes.drop_nulls().to_numpy(), YES, NO)
    # A full sentence's first token mostly says that the answer goes on. A yes or no has its content there.
    is_first = np.diff(sentences, prepend=-1) > 0
    in_full_sentence = (kinds[sentences] == SENTENCE) & ~is_first
    is_measured = in_full_sentence | (kinds[sentences] == SHORT) | (is_first & (kinds[sentences] >= YES))
    # The loss with the reference is how much a token leaves for the image to explain.
    weights = np.clip(gains + losses, MIN_TOKEN_WEIGHT, MAX_TOKEN_WEIGHT) if has_losses else 1
    all_words = np.ones(len(words))

    sentence_columns = {
        "position": tokens.positions[tokens.record_indices[first_tokens]],
        "first_token": tokens.get_indices_in_record(first_tokens).astype(np.int32),
        "token_count": token_counts.astype(np.int32),
        "turn": tokens.get_column("token_turns")[first_tokens],
        "start": tokens.get_column("starts")[first_tokens],
        "end": tokens.get_column("ends")[first_tokens + token_counts - 1],
        "kind": kinds.astype(np.int8),
        "measured_count": np.bincount(sentences[is_measured], minlength=sentence_count).astype(np.int32),
        "gain": average_by_group(sentences, gains, sentence_count, weights * is_measured),
        "loss": average_by_group(sentences, losses, sentence_count, is_measured),
    }
    first_kinds = np.full(record_count, SENTENCE, np.int8)
    scored_records, first_sentences = np.unique(tokens.record_indices[first_tokens], return_index=True)
    first_kinds[scored_records] = kinds[first_sentences]
    record_columns = {
        "position": tokens.positions,
        "token_count": tokens.token_counts,
        "first_kind": first_kinds,
        "word_gain": average_by_group(records, gains, record_count, all_words),
        "word_loss": average_by_group(records, losses, record_count, all_words),
        "measured_count": np.bincount(records[in_full_sentence], minlength=record_count).astype(np.int32),
        "positive_gain": average_by_group(records, gains.clip(min=0), record_count, in_full_sentence),
        "negative_gain": average_by_group(records, (-gains).clip(min=0), record_count, in_full_sentence),
    }
    record_table, sentence_table = pl.DataFrame(record_columns), pl.DataFrame(sentence_columns)
    if has_losses:
        return record_table, sentence_table
    unknown = pl.lit(None, pl.Float32)
    return record_table.with_columns(word_loss=unknown), sentence_table.with_columns(loss=unknown)


def measure_sentences(run: Run) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a row for each row of the scores, and one for each sentence. Losses are null if the run stores none."""
    records, sentences = zip(*map_answer_tokens(measure_batch, run, ["gains", "losses"]), strict=True)
    return pl.concat(records), pl.concat(sentences)
