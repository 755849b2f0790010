"""MM-Vet v1 (Yu et al. 2023): open questions that each need several capabilities, marked from 0 to 1 by a judge."""

from collections.abc import Iterator

from visgain.evaluation.benchmark import Answer, AnswerFormat, Benchmark, Question
from visgain.evaluation.counts import Counts
from visgain.evaluation.downloads import Asset
from visgain.evaluation.grading import Grading
from visgain.evaluation.rows import Id, Picture, Row, named, read_rows
from visgain.evaluation.source import Source

REMINDER = "\nPredict the correctness of the answer (digit): "
# The official script asks once more, at 2.0, and never reads that reply.
TRIES = (("", 0.0), (REMINDER, 0.0), (REMINDER, 0.5), (REMINDER, 1.0), (REMINDER, 1.5))
RUBRIC = Asset(
    "yuweihao/MM-Vet",
    "acde843e02dae30047bb456ee4a8ab28dee7e0ae",
    "mm-vet_evaluator.py",
    "68cfd25dc1c83d9dbf695c86854749083fc3899398ef88ca2d70cea3ddd82cbf",
    variable="prompt",
)


class VetRow(Row):
    id: Id = named("id", "question_id")
    question: str
    answer: str
    capability: list[str] | str
    image: Picture = named("imagename", "image")


def read(source: Source) -> Iterator[Question]:
    for row in read_rows(source.files("mm-vet.json", "mm-vet/mm-vet.json", "data/test-*.parquet"), VetRow):
        listed = row.capability.split(",") if isinstance(row.capability, str) else row.capability
        yield Question(full_id(row.id), row.question, row.image, row.truth() | {"capability": sorted(set(listed))})


def full_id(id: str) -> str:
    return f"v1_{id}" if id.isdecimal() else id  # LLaVA drops the prefix


def mark(reply: str) -> float | None:
    try:
        value = float(reply.split(" ")[0])
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None


def count(answers: list[Answer], grading: Grading) -> Iterator[Counts]:
    rubric, texts = grading.rubric(RUBRIC), []
    for answer in answers:
        reference = answer.truth["answer"].replace("<AND>", " <AND> ").replace("<OR>", " <OR> ")
        texts.append(f"{rubric}\n{answer.truth['question']} | {reference} | {answer.text} | ")
    marks: dict[int, float | None] = dict.fromkeys(range(len(answers)))
    for reminder, temperature in TRIES:
        unread = [index for index, value in marks.items() if value is None]
        asked = [texts[index] + reminder for index in unread]
        replies = grading.judge.ask(asked, "gpt-4-0613", max_tokens=3, temperature=temperature)
        marks.update(zip(unread, map(mark, replies), strict=True))
    for answer, value in zip(answers, marks.values(), strict=True):
        needed = answer.truth["capability"]
        names = ["total", *(f"capability/{name}" for name in needed), f"set/{'_'.join(needed)}"]
        yield dict.fromkeys(names, 100 * (value or 0)) | {"unparsed": value is None}


BENCHMARK = Benchmark(
    title="MM-Vet",
    protocols={"official": "the official rubric, parser and retries"},
    hub="lmms-lab-encoder/MMVet",
    hub_files=("data/test-*.parquet",),
    max_new_tokens=1024,
    read=read,
    count=count,
    reference=lambda truth: truth["answer"].split("<OR>")[0].replace("<AND>", ", "),
    headline={"total": "MM-Vet ↑"},
    answers=AnswerFormat(
        suffix=".json",
        write=lambda answers: {answer.question.id: answer.text for answer in answers},
        id_keys=("question_id", "id"),
        text_keys=("text", "value"),
        resolve=lambda ids, path, questions: list(map(full_id, ids)),
    ),
)
