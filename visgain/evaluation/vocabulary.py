"""Find the object classes that a text names."""

import re
import unicodedata
from pathlib import Path

from visgain.data.reading import read_text
from visgain.errors import VisgainError

Vocabulary = dict[str, str]  # a phrase in lower case, and its class
VOCABULARY = "vocabulary.txt"
NO_CLASS = "-"  # its phrases hide the words within them: a "train track" is no train
IRREGULAR_PLURALS = {
    "person": "people",
    "knife": "knives",
    "mouse": "mice",
    "sheep": "sheep",
    "skis": "pairs of skis",
    "scissors": "pairs of scissors",
}


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())


def with_article(name: str) -> str:
    return f"an {name}" if name[:1].lower() in "aeiou" else f"a {name}"


def plural(name: str) -> str:
    if name in IRREGULAR_PLURALS:
        return IRREGULAR_PLURALS[name]
    if name.endswith(("s", "x", "z", "ch", "sh")):
        return name + "es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", name) + "s"


def vocabulary_lines(path: Path) -> list[list[str]]:
    """Each line holds a class and then its synonyms, parted by commas."""
    text = read_text(path)
    if re.search(r"\w[ \"]*[;\t][ \"]*\w", text):  # such a line would be read as one long name
        raise VisgainError(f"{path} has semicolons or tabs between its words: use commas")
    lines = ([" ".join(words(cell)) or cell.strip('" ') for cell in line.split(",")] for line in text.splitlines())
    return [list(filter(None, line)) for line in lines if any(line)]


def write_vocabulary(folder: Path, lines: list[list[str]]) -> None:
    folder.mkdir(parents=True)
    (folder / VOCABULARY).write_text("".join(", ".join(line) + "\n" for line in lines), encoding="utf-8")


def read_vocabulary(path: Path) -> Vocabulary:
    lines = vocabulary_lines(path)
    singular = {phrase: line[0] for line in lines for phrase in line[1:]}
    singular |= {line[0]: line[0] for line in lines}  # "man" stays a class where it has a line of its own
    return {plural(phrase): name for phrase, name in singular.items()} | singular


def mentions(text: str, vocabulary: Vocabulary) -> list[str]:
    """Left to right, repeats included. The longest phrase wins, so a "hot dog" is no dog."""
    found = []
    for clause in re.split(r"[.,;:!?\n]", text):
        remaining = words(clause)
        while remaining:
            lengths = range(min(len(remaining), 5), 0, -1)
            length = next((n for n in lengths if " ".join(remaining[:n]) in vocabulary), 1)
            found.append(vocabulary.get(" ".join(remaining[:length]), NO_CLASS))
            del remaining[:length]
    return [name for name in found if name != NO_CLASS]
