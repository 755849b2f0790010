"""The stored answer tokens beside their text, as flat arrays, a batch of records at a time."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow.parquet

from visgain.loops import map_ahead
from visgain.run import Run
from visgain.tables import scan_table

BATCH_RECORDS = 4096
OFFSET_COLUMNS = "position", "token_turns", "starts", "ends", "stops"
YES_OR_NO = r"(?i)^(yes|no)\s*(?:$|[,.;:!\n])"  # not "No one is there"


def compute_start_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths, dtype=np.int64) - lengths


def classify_characters(code_points: np.ndarray, predicate: Callable[[str], bool]) -> np.ndarray:
    """Call `predicate` once for each distinct character."""
    table = np.bincount(code_points, minlength=1) > 0
    table[table] = [predicate(chr(code_point)) for code_point in np.flatnonzero(table)]
    return table[code_points]


def is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


class AnswerTokens:
    """Unless stated otherwise, an array has one element for each token of the batch."""

    def __init__(self, run: Run, scores: pyarrow.RecordBatch) -> None:
        self.scores = scores
        self.positions = scores["position"].to_numpy()  # [records]
        nearby = scan_table(run.records).filter(pl.col("position").is_between(self.positions[0], self.positions[-1]))
        turns = nearby.select("position", "turns").collect().filter(pl.col("position").is_in(self.positions))["turns"]
        answer_text = pl.when(pl.col("role") == "assistant").then("text").otherwise(pl.lit(""))
        self.texts = turns.explode().struct.unnest().select(answer_text).to_series()  # [turns]
        self.token_counts = scores["stops"].value_lengths().to_numpy()  # [records]
        self.record_indices = np.repeat(np.arange(len(scores)), self.token_counts)
        first_texts = compute_start_offsets(turns.list.len().to_numpy())
        self.text_indices = first_texts[self.record_indices] + self.get_column("token_turns")
        self.first_tokens = np.flatnonzero(np.diff(self.text_indices, prepend=-1))  # [answers]

    def get_column(self, name: str) -> np.ndarray:
        return self.scores[name].flatten().to_numpy(zero_copy_only=False)

    def get_indices_in_record(self, token_indices: np.ndarray) -> np.ndarray:
        return token_indices - compute_start_offsets(self.token_counts)[self.record_indices[token_indices]]

    @cached_property
    def text(self) -> str:
        """All answers, with a line break after each."""
        return self.texts.str.join("\n").item() + "\n"

    @cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and end offsets in `text`."""
        offsets = compute_start_offsets(self.texts.str.len_chars().to_numpy() + 1)[self.text_indices]
        return offsets + self.get_column("starts"), offsets + self.get_column("ends")

    def match_yes_or_no(self) -> pl.Series:
        """For each answer: true if it opens with yes, false if with no, and otherwise null."""
        return self.texts.gather(self.text_indices[self.first_tokens]).str.extract(YES_OR_NO).str.len_chars() == 3


def map_answer_tokens[Result](
    function: Callable[[AnswerTokens], Result], run: Run, columns: Sequence[str] = ()
) -> Iterator[Result]:
    """Apply `function` to each batch of the scores, in order. A batch has those of `columns` that the run stores."""
    with pyarrow.parquet.ParquetFile(run.scores, pre_buffer=False) as file:
        stored = [name for name in columns if name in file.schema_arrow.names]
        batches = file.iter_batches(BATCH_RECORDS, columns=[*OFFSET_COLUMNS, *stored])
        yield from map_ahead(lambda batch: function(AnswerTokens(run, batch)), batches, ahead=2)


def read_verdicts(run: Run) -> pl.DataFrame:
    """Return the answers that open with yes or no: `position`, the index of their first `token`, and `yes`."""

    def find_verdicts(tokens: AnswerTokens) -> pl.DataFrame:
        columns = {
            "position": tokens.positions[tokens.record_indices[tokens.first_tokens]],
            "token": tokens.get_indices_in_record(tokens.first_tokens),
            "yes": tokens.match_yes_or_no(),
        }
        return pl.DataFrame(columns).drop_nulls()

    empty = pl.DataFrame(schema={"position": pl.Int64, "token": pl.Int64, "yes": pl.Boolean})
    return pl.concat([empty, *map_answer_tokens(find_verdicts, run)])
