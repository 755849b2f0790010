"""Many sequences in one row, with no padding, and each shared prefix in it once.

Nearly all of a language model's work is done token by token, so it runs on the packed row. Only attention needs whole
sequences, which it gets from the row's segments.
"""

from dataclasses import dataclass

import numpy as np

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # in one row


@dataclass
class Segment:
    """The tokens `path[first_query:]`, which are adjacent in the row, attend to all of `path`."""

    path: np.ndarray  # the row index of each token of one sequence
    first_query: int

    @property
    def query_count(self) -> int:
        return len(self.path) - self.first_query


@dataclass
class Packing:
    symbols: np.ndarray  # the packed row. An image's tokens are negative
    positions: np.ndarray  # each token's position in its own sequence, as [tokens] or for multimodal rotary [3, tokens]
    paths: list[np.ndarray]  # for each sequence, the row index of each token
    segments: list[Segment]  # in order, their queries are the row

    def trim_segments(self, required_indices: np.ndarray) -> list[Segment]:
        """Return each segment from its first token in `required_indices`, and drop the segments that have none."""
        is_required = np.zeros(len(self.symbols), bool)
        is_required[required_indices] = True
        trimmed = []
        for segment in self.segments:
            offsets = np.flatnonzero(is_required[segment.path[segment.first_query :]])
            if len(offsets):
                trimmed.append(Segment(segment.path, segment.first_query + int(offsets[0])))
        return trimmed


def pack_sequences(sequences: list[np.ndarray], dual: bool = False, unshare_last_token: bool = False) -> Packing:
    """In sorted order, a sequence shares its longest prefix with the one just before it.

    Under `dual` attention every token depends on all images, later ones too.
    """
    paths: dict[int, np.ndarray] = {}
    segments, symbols, positions = [], [], []
    previous = path = np.empty(0, np.int64)
    row_length = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        max_shared = max(0, min(len(previous), len(sequence)) - unshare_last_token)
        shared = int(np.logical_and.accumulate(previous[:max_shared] == sequence[:max_shared]).sum())
        if dual and any((tokens[shared:] < 0).any() for tokens in (previous, sequence)):
            shared = 0
        path = np.concatenate([path[:shared], np.arange(row_length, row_length + len(sequence) - shared)])
        paths[index] = path
        previous = sequence
        if shared < len(sequence):
            segments.append(Segment(path, shared))
            symbols.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            row_length += len(sequence) - shared
    ordered_paths = [paths[index] for index in range(len(sequences))]
    return Packing(np.concatenate(symbols), np.concatenate(positions), ordered_paths, segments)
