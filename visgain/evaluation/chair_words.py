"""Find COCO's classes in a text as CHAIR's scorers do. Their quirks stay, since mending one changes the scores."""

from collections.abc import Callable
from functools import cache

import nltk
from textblob.en.inflect import singularize

from visgain.errors import VisgainError

ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
NLTK_DATA = "punkt_tab averaged_perceptron_tagger_eng wordnet"
WORDNET_CLASSES = {"J": "a", "V": "v", "R": "r"}  # by a tag's first letter. All else is a noun


def parse_synonyms(text: str) -> dict[str, str]:
    """Entries are not cleaned: those with a stray space or a capital never match."""
    lines = [line.strip().split(", ") for line in text.splitlines() if line.strip()]
    return {phrase: line[0] for line in lines for phrase in line}


def word_pairs(synonyms: dict[str, str]) -> dict[str, str]:
    """What each pair of words is read as. One that is no synonym hides its words."""
    listed = {phrase.strip() for phrase in synonyms if len(phrase.split()) == 2} - {"dining table"}
    return {
        **{pair: pair for pair in (*listed, "home plate", "train track")},
        **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in ANIMALS},
        **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
        **{"bow tie": "tie", "toilet seat": "toilet", "wine glas": "wine glass"},
    }


@cache
def singular(word: str) -> str:
    """As the `pattern` library does, which no longer installs. TextBlob's copy differs in these endings."""
    if word.endswith(("collies", "doggies")):
        return word
    return word.removesuffix("es") if word.endswith("buses") else singularize(word)


def singular_tokens(text: str) -> list[str]:
    # Punkt needs no data here: no abbreviation that its English model knows is the name of an object.
    sentences = nltk.PunktSentenceTokenizer().tokenize(text)
    return [singular(word) for sentence in sentences for word in nltk.word_tokenize(sentence, preserve_line=True)]


def lemma_tokens(text: str) -> list[str]:
    try:
        tagged = tagger().tag(nltk.word_tokenize(text))
        return [nltk.WordNetLemmatizer().lemmatize(word, WORDNET_CLASSES.get(tag[0], "n")) for word, tag in tagged]
    except LookupError:
        raise VisgainError(f"the protocol `opera` needs NLTK's data: python -m nltk.downloader {NLTK_DATA}") from None


@cache
def tagger() -> nltk.PerceptronTagger:
    return nltk.PerceptronTagger()


def official_reader(synonyms: dict[str, str], protocol: str) -> Callable[[str], tuple[list[str], int]]:
    pairs, tokenize = word_pairs(synonyms), lemma_tokens if protocol == "opera" else singular_tokens

    def read(text: str) -> tuple[list[str], int]:
        remaining, merged = tokenize(text.lower())[::-1], []
        while remaining:
            word = remaining.pop()
            if remaining and f"{word} {remaining[-1]}" in pairs:
                word = pairs[f"{word} {remaining.pop()}"]
            merged.append(word)
        hidden = "seat" if "toilet" in merged else None
        return [synonyms[word] for word in merged if word in synonyms and word != hidden], len(merged)

    return read
