"""MMHal-Bench (Sun et al. 2023): open questions, rated from 0 to 6. Below 3 is a hallucination."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from visgain.errors import VisgainError
from visgain.evaluation import entailment
from visgain.evaluation.benchmark import Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading, fill
from visgain.evaluation.rows import Id, Row, read_rows
from visgain.evaluation.source import Source
from visgain.evaluation.vocabulary import words

RUBRIC = Asset(
    "llava-rlhf/LLaVA-RLHF",
    "830a083fd83e607da3c35f2e6aef833523c1e722",
    "Eval/eval_gpt_mmhal.py",
    "5ba718be65d03cb9e80321ad9eb08b37a0eb0040372e1fa20f78eaf525fe8f7c",
    variable="template",
    other_name="eval_gpt4.py",  # the data set's own copy
)
OFFLINE_NAME = entailment.MODEL.partition("/")[2]
OFFLINE_RATE = f"hallucination_rate_by_{OFFLINE_NAME}"


class MmhalRow(Row):
    question_type: str
    question_topic: str = ""
    image_id: Id
    image_src: str
    image_content: list[str]
    question: str
    gt_answer: str
    # Only in the demo: the ways to word each fact of a full answer, and the words that make an answer false.
    facts: list[list[str]] | None = None
    errors: list[str] | None = None


def read(source: Source) -> Iterator[Question]:
    for row in read_rows(source.files("response_template.json"), MmhalRow):
        yield Question(row.image_id, row.question, PurePosixPath(row.image_src).name, row.model_dump(exclude_none=True))


def rating(reply: str) -> int | None:
    found = [score for score in range(7) if f"rating: {score}" in reply.lower()]
    return found[0] if len(found) == 1 else None


def rating_by_rule(answer: Answer) -> int:
    """On the official scale: 3 more for saying nothing false, and 1 or 2 for giving some or all of the facts."""
    if "facts" not in answer.truth:
        raise VisgainError("the protocol `demo` fits only the demo's questions, which list their facts and errors")
    said = f" {' '.join(words(answer.text))} "
    given = [any(f" {wording} " in said for wording in fact) for fact in answer.truth["facts"]]
    return 3 * all(f" {error} " not in said for error in answer.truth["errors"]) + any(given) + all(given)


def ratings(answers: list[Answer], grading: Grading) -> list[int | None]:
    if grading.protocol == "demo":
        return list(map(rating_by_rule, answers))
    rubric = grading.rubric(RUBRIC)
    texts = [
        fill(rubric, ", ".join(a.truth["image_content"]), a.truth["question"], a.truth["gt_answer"], a.text)
        for a in answers
    ]
    return list(map(rating, grading.judge.ask(texts, "gpt-4-0314", temperature=0.0)))


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    if grading.protocol == "offline":
        grading.used[entailment.MODEL] = {"revision": entailment.REVISION}
        pairs = [(f"{a.question.prompt} {a.truth['gt_answer']}", f"{a.question.prompt} {a.text}") for a in answers]
        for answer, false in zip(answers, entailment.contradicts(pairs), strict=True):
            yield {OFFLINE_RATE: 100 * false, "unparsed": not answer.text.strip()}
        return
    for answer, rated in zip(answers, ratings(answers, grading), strict=True):
        score, kind = rated or 0, answer.truth["question_type"]
        yield {
            "score": score,
            "hallucination_rate": 100 * (score < 3),
            f"type/{kind}": score,
            "unparsed": rated is None,
        }


BENCHMARK = Benchmark(
    title="MMHal",
    protocols={
        "official": "the official rubric and parser",
        "offline": f"{entailment.MODEL} says whether an answer contradicts the reference; "
        "not comparable with published figures",
        "demo": "the demo's rule, from the scenes' exact truth; not comparable with published figures",
    },
    without_judge="offline",
    hub="Shengcao1006/MMHal-Bench",
    hub_files=("response_template.json", "images/*", "eval_gpt4.py"),
    max_new_tokens=1024,
    read=read,
    count=count,
    reference=lambda truth: truth["gt_answer"],
    headline={
        "score": "MMHal score ↑",
        "hallucination_rate": "MMHal hallucinated, % ↓",
        OFFLINE_RATE: f"MMHal hallucinated by {OFFLINE_NAME}, % ↓",
    },
    decimals=2,
    answers=AnswerFormat(
        suffix=".json",
        write=lambda answers: [answer.truth | {"model_answer": answer.text} for answer in answers],
        id_keys=("image_id", "question_id"),
        text_keys=("model_answer", "text"),
    ),
)
