"""Answer files as users have them, and as they go wrong."""

import json
from contextlib import nullcontext

import polars as pl
import pytest

import visgain
from tests.benchmark_files import POPE, mmbench_rows, official, write_tsv
from tests.samples import values, write_json, write_lines
from visgain import VisgainError
from visgain.evaluation.benchmarks.mmbench import chosen_letter
from visgain.evaluation.questions import read_questions
from visgain.evaluation.source import Source
from visgain.settings import QuestionSettings

RIGHT = [{"questionId": 11, "answer": "Paul"}, {"questionId": 12, "answer": "$94"}]


@pytest.fixture
def grade(tmp_path):
    data = official("docvqa", tmp_path / "docvqa")

    def graded(content, name="answers.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return visgain.grade("docvqa", data, tmp_path / name)

    return graded


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RIGHT[::-1], indent=2)),
        ("a.json", "\ufeff\r\n" + "\r\n\r\n".join(map(json.dumps, RIGHT))),
        ("a.jsonl", '{"question_id": "11", "text": "Paul"}\n{"question_id": 12.0, "text": "$94"}'),
        ("a.csv", '\ufeffquestionId, answer\r\n11,Paul\r\n,\r\n12.0,"$94"\r\n'),
        ("a.TSV", "answer\tquestionId\nPaul\t11\n$94\t 12\n"),
    ],
)
def test_answers_as_they_are_saved(grade, name, content):
    assert values(grade(content, name))["anls"] == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RIGHT[0]), r"1 missing \(12\)"),
        (json.dumps([*RIGHT, RIGHT[0]]), r"1 repeated \(11\)"),
        (json.dumps([*RIGHT, {"questionId": 13, "answer": ""}]), r"1 extra \(13\)"),
        (
            json.dumps([row | {"prompt": "Who  signed? Be brief."} for row in RIGHT]),
            r"1 given to another question \(12\)",
        ),
        ('{"11": "Paul", "11": "Saul"}', "repeats 11"),
        ('[{"questionId": 11, "reply": "Paul"}]', "row 1: it has no 'answer' or 'text', only questionId, reply"),
        ('[{"questionId": 11, "answer": null}]', "row 1: answer: Input should be a valid string"),
        ('[{"questionId": 11, "answer": "Paul"}, 7]', "row 2: not a record"),
        ('{"questionId": 11, "answer": "Paul"}\n{"questionId": 12, "ans', "not JSON: line 2"),
        (
            '[{"questionId": 11, "answer": "Who signed?"}, {"questionId": 12, "answer": "What is the total?"}]',
            "holds the questions",
        ),
        ("", "holds no answers"),
        (json.dumps(RIGHT).encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_in_answers_are_named(grade, content, message):
    with pytest.raises(VisgainError, match=message):
        grade(content)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.tsv"])
def test_a_damaged_table_is_named(grade, name):
    with pytest.raises(VisgainError, match=f"{name} can't be read"):
        grade('questionId\tanswer\n11\t"Pa', name)


def test_popes_own_answer_files_have_no_ids_and_are_checked_by_their_questions(tmp_path):
    data = official("pope", tmp_path / "pope")
    files = [
        write_lines(
            tmp_path / f"mine_{split}.json", [{"question": row["text"], "answer": row["label"]} for row in table]
        )
        for split, table in POPE.items()
    ]
    assert values(visgain.grade("pope", data, files))["f1"] == 100
    assert (
        values(visgain.grade("pope", data / "coco_pope_random.json", files[1].rename(tmp_path / "a.json")))["f1"] == 100
    )
    with pytest.raises(
        VisgainError, match=r"2 given to another question \(popular/2, popular/4\).*revisions must not be mixed"
    ):
        visgain.grade("pope", data / "coco_pope_popular.json", tmp_path / "a.json")


def test_mmbench_takes_the_prediction_column_of_a_table_never_the_label(tmp_path):
    data = write_tsv(tmp_path / "dev.tsv", mmbench_rows())
    with pytest.raises(VisgainError, match="has no 'prediction' or 'text'"):
        visgain.grade("mmbench", data, data)
    table = [{"index": row["index"], "answer": row["answer"], "prediction": "A"} for row in mmbench_rows()]
    pl.DataFrame(table).write_excel(tmp_path / "a.xlsx")
    for answers in (write_tsv(tmp_path / "a.tsv", table), tmp_path / "a.xlsx"):
        assert values(visgain.grade("mmbench", data, answers))["all_rows"] == 40


def test_repeated_question_ids_are_refused(tmp_path):
    data = write_json(tmp_path / "q.json", [{"questionId": 11, "question": "?", "answers": ["a"]}] * 2)
    with pytest.raises(VisgainError, match="repeats 1 question ids: 11"):
        visgain.grade("docvqa", data, write_json(tmp_path / "a.json", RIGHT[:1]))


LABELS, PREDICTIONS = ["yes", "no", "yes", "no"], ["yes", "yes", "no", "no"]
QUESTIONS = [f"Is there a {name} in the image?" for name in ("cup", "fork", "chair", "kite")]


@pytest.fixture
def grade_pope(tmp_path):
    rows = [{"question_id": i + 1, "image": "a.jpg", "text": QUESTIONS[i], "label": LABELS[i]} for i in range(4)]
    data = write_lines(tmp_path / "coco_pope_random.json", rows)

    def grade_columns(**columns):
        pl.DataFrame({"question_id": [1, 2, 3, 4], **columns}).write_csv(tmp_path / "answers.csv")
        return visgain.grade("pope", data, tmp_path / "answers.csv")

    return grade_columns


@pytest.mark.parametrize(
    "columns",
    [
        *({"answer": LABELS, name: PREDICTIONS} for name in ("response", "prediction", "text", "model_answer")),
        {"text": QUESTIONS, "answer": PREDICTIONS},
        {"label": LABELS, "answer": PREDICTIONS},
        {"answer": PREDICTIONS, "note": ["a"] * 4},
    ],
)
def test_the_label_column_is_never_the_prediction(grade_pope, columns):
    assert values(grade_pope(**columns))["f1"] == 50


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": LABELS, "llava_7b": PREDICTIONS}, "holds the labels, so the predictions may be in llava_7b"),
        ({"response": LABELS, "prediction": PREDICTIONS}, "several columns, prediction, response"),
    ],
)
def test_ambiguous_prediction_columns_are_named(grade_pope, columns, message):
    with pytest.raises(VisgainError, match=message):
        grade_pope(**columns)


def test_a_benchmarks_data_is_not_its_own_answers(tmp_path):
    data = tmp_path / "test.parquet"
    pl.DataFrame({"question_id": [1, 2, 3, 4], "question": QUESTIONS, "answer": LABELS}).write_parquet(data)
    with pytest.raises(VisgainError, match="holds the labels"):
        visgain.grade("pope", data, data)


@pytest.mark.parametrize(
    "template",
    ["<think>It is there or not.</think>\n{}", "Or not.\n</think>\n\n{}", "<think>not</think><answer>{}</answer>"],
)
def test_reasoning_is_removed_before_parsing(grade_pope, template):
    result = grade_pope(text=[template.format(label.title()) for label in LABELS])
    assert (values(result)["f1"], result["unparsed"]) == (100, 0)


def test_reasoning_that_never_ends_is_no_answer(grade_pope):
    assert grade_pope(text=["<think>yes, it may be"] * 4)["unparsed"] == 4


@pytest.mark.parametrize(
    ("misspelt_splits", "is_mixed"),
    [(["adversarial"], False), (["adversarial", "random", "popular"], False), (["adversarial", "popular"], True)],
)
def test_pope_revisions_are_told_apart_and_the_spelling_does_not_matter(tmp_path, misspelt_splits, is_mixed):
    answers = []
    for split in ("adversarial", "random", "popular"):
        questions = [{"text": QUESTIONS[0], "label": "yes", "image": f"{index}.jpg"} for index in range(3000)]
        answers.append(write_lines(tmp_path / f"{split}.jsonl", [{"question": QUESTIONS[0], "answer": "Yes"}] * 3000))
        if split in misspelt_splits:
            questions[0]["text"] = QUESTIONS[0].replace("image", "imange")
        write_lines(tmp_path / f"coco_pope_{split}.json", questions)
    with pytest.raises(VisgainError, match="mixes POPE's revisions") if is_mixed else nullcontext():
        assert values(visgain.grade("pope", tmp_path, answers))["f1"] == 100


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("A, B, C and D are shapes.\n**Answer:** (C)", "C"),
        ("B or C?\n$\\boxed{D}$", "D"),
        ("The answer is a circle", "B"),
        ("It is hard, but the answer is a guess of mine", None),
        ("I see A dog there", None),
        ("The answer is Blue, for the long reasons that are given above", None),
    ],
)
def test_mmbench_reads_a_final_line_and_no_article(reply, expected):
    assert chosen_letter(reply, {"A": "square", "B": "circle", "C": "star", "D": "oval"}) == expected


@pytest.mark.parametrize(("options", "empty_cells"), [(["1", "2", "3", "None"], []), (["1", "2"], ["None"] * 2)])
def test_mmbench_tells_the_option_none_from_an_empty_cell(tmp_path, options, empty_cells):
    table = []
    for shift in range(len(options)):
        rotated = options[shift:] + options[:shift]
        letter = "ABCD"[rotated.index("2")]
        cells = dict(zip("ABCD", rotated + empty_cells, strict=True))
        table.append({"index": 1 + shift * 10**6, "question": "?", **cells, "answer": letter, "prediction": letter})
    data = write_tsv(tmp_path / "table.tsv", table)
    assert values(visgain.grade("mmbench", data, data))["circular"] == 100
    questions = read_questions("mmbench", Source(QuestionSettings(data=data)))
    assert {len(question.truth["options"]) for question in questions} == {len(options)}
