"""Coloured tokens in a terminal."""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from visgain.reporting.pieces import Piece


def print_explanation(pieces: list[Piece], vig: float, console: Console | None = None) -> None:
    """Each gain stands under its token, so that the output also reads without colour."""
    console = console or Console()
    tokens, gains = Text(), Text(style="dim")
    for piece in pieces:
        text = piece.text.strip(" ") or "␣"
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
        gain = f"{piece.gain:+.1f}"
        width = max(cell_len(text), len(gain))
        if gains and len(gains) + width + 1 > console.width:
            console.print(tokens, gains, sep="\n")
            tokens, gains = Text(), Text(style="dim")
        tokens.append(text + " " * (width - cell_len(text)), style=f"#000000 on {piece.colour}").append(" ")
        gains.append(gain.ljust(width + 1))
    console.print(tokens, gains, Text(f"VIG {vig:+.3f}", style="bold"), sep="\n")
