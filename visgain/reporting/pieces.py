"""An answer cut into the pieces that a reader sees coloured."""

import math
from dataclasses import dataclass, field
from typing import Any

END_OF_TURN = "¶"
# Blue and orange stay apart under the common kinds of colour blindness.
GAIN_COLOUR, LOSS_COLOUR = (86, 160, 240), (245, 150, 50)
FULL_COLOUR_GAIN = 4.0


@dataclass
class Piece:
    text: str
    gain: float
    tokens: list[int] = field(default_factory=list, repr=False, compare=False)  # among the record's answer tokens

    @property
    def colour(self) -> str:
        strength = math.sqrt(min(abs(self.gain) / FULL_COLOUR_GAIN, 1))  # most gains are small, and should still show
        channels = GAIN_COLOUR if self.gain > 0 else LOSS_COLOUR
        return "#" + "".join(f"{round(255 - (255 - channel) * strength):02x}" for channel in channels)


def answer_pieces(text: str, turn: int, scores: dict[str, Any]) -> list[Piece]:
    """Tokens that share a character, or have none of their own, make one piece with the sum of their gains."""
    pieces: list[Piece] = []
    shown, leading = 0, Piece("", 0.0)
    columns = (scores[name] for name in ("token_turns", "ends", "gains", "stops"))
    for index, (token_turn, end, gain, is_stop) in enumerate(zip(*columns, strict=True)):
        if token_turn != turn:
            continue
        if is_stop:
            pieces.append(Piece(END_OF_TURN, 0.0))
        elif end > shown:
            pieces.append(Piece(text[shown:end], leading.gain, leading.tokens))
            shown, leading = end, Piece("", 0.0)
        piece = pieces[-1] if pieces else leading
        piece.gain += gain
        piece.tokens.append(index)
    return pieces
