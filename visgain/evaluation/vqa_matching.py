"""The two ways in which the authors of Words or Vision match a short answer. Neither is VQA's official score."""

import re
import string

UNITS = "zero one two three four five six seven eight nine ten"
TEENS = "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety hundred"
UP_TO_TEN = {word: str(number) for number, word in enumerate(UNITS.split())}
NUMBERS = dict(
    zip(
        f"{UNITS} {TEENS} {TENS} thousand million".split(),
        map(str, [*range(20), *range(20, 101, 10), 10**3, 10**6]),
        strict=True,
    )
)
MARKS = ';/[]"{}()=+\\_-><@`,?!'


def overlaps(answer: str, references: list[str]) -> bool:
    def with_digits(text: str) -> str:
        digits = re.sub(r"\w+", lambda word: NUMBERS.get(word[0], word[0]), text.lower())
        return " ".join(re.sub(r"[^\w\s]", "", digits).split())

    def without_articles(text: str) -> str:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    said = with_digits(answer)
    for reference in references:
        wanted = with_digits(reference)
        either_way = said == wanted or (said and wanted and (wanted in said or said in wanted))
        if either_way or without_articles(reference) in without_articles(answer):
            return True
    return False


def agreement(answer: str, references: list[str], contractions: dict[str, str]) -> float:
    """The mean, with each annotator left out in turn, of a third for each other one whose answer is within it."""
    if "the answer is " in answer:
        answer = answer.split("the answer is ")[1].strip()
    said = vqa_form(one_line(answer.removesuffix(".")), contractions)
    wanted = list(map(one_line, references))
    if len(set(wanted)) > 1:  # as in VQA's own script, references that all agree are left as they are
        wanted = [vqa_form(reference, contractions) for reference in wanted]
    hits = [reference in said for reference in wanted]
    return sum(min(1, (sum(hits) - own) / 3) for own in hits) / len(hits)


def one_line(text: str) -> str:
    return re.sub(r"[\n\t]", " ", text).strip().lower()


def vqa_form(text: str, contractions: dict[str, str]) -> str:
    has_thousands = re.search(r"\d,\d", text)
    spacing = {ord(mark): "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " " for mark in MARKS}
    # VQA's script passes a flag, worth 32, where the count goes.
    tokens = re.sub(r"\.(?!\d)", "", text.translate(spacing), count=32).split()
    numbered = (UP_TO_TEN.get("zero" if token == "none" else token, token) for token in tokens)
    return " ".join(contractions.get(token, token) for token in numbered if token not in ("a", "an", "the"))
