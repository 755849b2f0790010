"""Each benchmark's rules, on examples small enough to work out by hand."""

import json

import pytest

import visgain
from tests.benchmark_files import POPE, RUBRICS, coco, mmbench_rows, official, write_tsv
from tests.samples import png, values, write_json, write_lines
from tests.servers import asked, completion
from visgain import VisgainError
from visgain.evaluation import chair_words
from visgain.evaluation.counts import resample, with_interval
from visgain.evaluation.negatives import object_questions
from visgain.evaluation.source import Source
from visgain.evaluation.vocabulary import mentions, read_vocabulary, write_vocabulary
from visgain.recipes.coco import vocabulary_for
from visgain.settings import GradeSettings, QuestionSettings
from visgain.storage import digest


@pytest.fixture
def grade(tmp_path, assets):
    """Grades texts by question id, in LLaVA's answer format."""

    def graded(name, texts, data=None, **options):
        data = data or (tmp_path / name if (tmp_path / name).exists() else official(name, tmp_path / name))
        answers = write_lines(tmp_path / "answers.jsonl", [{"question_id": id, "text": t} for id, t in texts.items()])
        return visgain.grade(name, data, answers, assets=assets, **options)

    return graded


def test_pope_averages_its_splits_and_reads_answers_as_the_official_parser_does(grade):
    texts = ["Yes.", "NO", "There is not.", "No, none.", *["Yes", "No"] * 2, *["No"] * 4]
    ids = [offset + id for offset in (0, 10**7, 2 * 10**7) for id in range(1, 5)]
    result = grade("pope", dict(zip(ids, texts, strict=True)))
    found = values(result)
    assert [found[f"{split}/f1"] for split in POPE] == [50, 100, 0]
    assert (found["f1"], found["accuracy"], found["popular/precision"]) == (50, pytest.approx(200 / 3), 0)
    assert result["unparsed"] == 1


def test_pope_builds_questions_with_absent_objects_chosen_three_ways(tmp_path):
    folder = coco(tmp_path, [["toilet"], ["toilet", "chair"], *[["person"]] * 3], None)
    for seed in (1, 2):
        (folder / f"{seed}.png").write_bytes(png(seed))
    built = list(object_questions(Source(QuestionSettings(data=folder), trained_on={digest(png(2))})))
    by_label = {(row["category"], row["label"]): row["text"] for row in built}
    assert len(built) == len(by_label) == 6
    assert {row["image"] for row in built} == {"1.png"}
    assert {by_label[split, "yes"] for split in POPE} == {"Is there a toilet in the image?"}
    assert by_label["popular", "no"] == "Is there a person in the image?"
    assert by_label["adversarial", "no"] == "Is there a chair in the image?"
    assert "toilet" not in by_label["random", "no"]


def test_pope_refuses_splits_of_different_revisions(tmp_path, grade):
    for split, word in (("random", "image"), ("popular", "imange")):
        table = [{"question_id": id, "text": f"Is it in the {word}?", "label": "no"} for id in range(3000)]
        write_lines(tmp_path / f"coco_pope_{split}.json", table)
    with pytest.raises(VisgainError, match="mixes POPE's revisions: popular is that of August 2023, random is newer"):
        grade("pope", {1: "No"}, tmp_path)


def test_chair_counts_captions_as_truth_and_comes_with_recall_and_length(grade):
    found = values(grade("chair", {1: "A man, a puppy, dogs and a train.", 2: "Two buses"}))
    expected = {"chair_s": 50, "chair_i": 20, "recall": 100, "words": 5, "hit_limit": None, "unfinished": 50}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A bus. Two buses. Abuses.", ["bus"]),
        ("A baby dog. The dog's hot dogs.", ["dog", "dog", "hot dog"]),
        ("A passenger train on the train tracks.", ["train"]),
        ("The seat of the toilet.", ["toilet"]),
        ("A seat for MEN.", ["chair", "person"]),
    ],
)
def test_chair_keeps_the_original_scorers_quirks(text, expected):
    assert (
        chair_words.official_reader(chair_words.parse_synonyms(RUBRICS["synonyms.txt"]), "original")(text)[0]
        == expected
    )


def test_chair_reads_the_training_split_only_for_answers_about_it(tmp_path, grade):
    folder = coco(official("chair", tmp_path / "coco"), [["train"]], ["Rails."], "train2014", first=3)
    assert values(grade("chair", {1: "A dog.", 3: "A train."}, folder))["chair_s"] == 0
    with pytest.raises(VisgainError, match=r"1 extra answers, about images that .* lacks: 9"):
        grade("chair", {1: "A dog.", 9: "A train."}, folder)
    (folder / "annotations" / "instances_train2014.json").write_text("damaged")
    assert grade("chair", {2: "A dog."}, folder)["questions"] == 1


def test_chair_refuses_truth_that_would_inflate_it(tmp_path, grade, assets):
    with pytest.raises(VisgainError, match="captions"):
        grade("chair", {1: "A man."}, coco(tmp_path / "no captions", [["dog"]], None))
    (assets / "synonyms.txt").write_text("person, man\n")
    with pytest.raises(VisgainError, match="word list lacks dog"):
        grade("chair", {1: "A man."})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two buses and a Bus.", ["bus", "bus"]),
        ("Hot dogs and the dog's knives.", ["hot dog", "dog", "knife"]),
        ("It is hot. Dogs pant.", ["dog"]),
        ("Women by the train tracks, and a cat.", ["person"]),
        ("A pineapple.", []),
    ],
)
def test_phrases(tmp_path, text, expected):
    write_vocabulary(tmp_path / "words", vocabulary_for(["apple", "bus", "dog", "hot dog", "knife", "person", "train"]))
    assert mentions(text, read_vocabulary(tmp_path / "words" / "vocabulary.txt")) == expected


def test_a_vocabulary_as_people_type_it(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes('\ufeff"Dog",Puppy ,, hound\r\n\r\nHOT  DOG, frank, wu\u0308rstchen\r\n'.encode())
    assert mentions("Puppies, a hound, Würstchen", read_vocabulary(path)) == ["dog", "dog", "hot dog"]
    path.write_text("dog;puppy\n")
    with pytest.raises(VisgainError, match="commas"):
        read_vocabulary(path)


def test_mmhal_counts_an_unreadable_verdict_as_the_official_script_does(grade, serve):
    judge = serve(lambda request: completion("Rating: 4" if asked(request).endswith("{0} {}") else "**Rating:** 6"))
    result = grade("mmhal", {"id1": "{0} {}", "id2": "Red."}, judge_url=judge.url)
    assert values(result) == {"score": 2, "hallucination_rate": 50, "type/attribute": 4, "type/other": 0}
    assert result["unparsed"] == 1
    assert "Rate. Dog, Bus / What colour is dog 1? / The dog is black. / {0} {}" in map(asked, judge.requests)


def test_mmbench_needs_every_rotation_right(grade):
    result = grade("mmbench", {1: "A", 1000001: "It is a cat", 2000001: "(B)", 2: "A.", 1000002: "Maybe"})
    kinds = {"category/kind 1": 100, "category/kind 2": 0, "l2-category/both": 50}
    assert values(result) == {"circular": 50, "first_pass": 100, "all_rows": 80, **kinds}
    assert (result["protocol"], result["unparsed"]) == ("exact", 1)


def test_mmbench_asks_a_judge_only_where_it_could_change_the_score(grade, serve):
    replies = iter(["I wonder.", "B"])
    judge = serve(lambda _: completion(next(replies)))
    result = grade("mmbench", {1: "B", 1000001: "Hm", 2000001: "B", 2: "A", 1000002: "Crimson"}, judge_url=judge.url)
    assert (values(result)["circular"], result["protocol"]) == (50, "official")
    text = "Match Which is 2?? There are several options: \nA. blue\nB. red\nAnswer: Crimson"
    assert list(map(asked, judge.requests)) == [text, text]


@pytest.mark.parametrize("dropped", [1, 1000001, 2000001, 1000002])
def test_mmbench_names_a_question_that_lacks_a_rotation(tmp_path, grade, dropped):
    kept = [row | {"image": ""} for row in mmbench_rows() if row["index"] != dropped]
    with pytest.raises(VisgainError, match=f"lacks rotations of 1 questions: {dropped % 10}$"):
        grade("mmbench", {row["index"]: "A" for row in kept}, write_tsv(tmp_path / "cut.tsv", kept))


def test_llava_wild_divides_mean_marks(grade, serve):
    judge = serve(lambda request: completion("8 4\nWhy." if "First" in asked(request) else "10,5"))
    assert values(grade("llava-wild", {2: "Second", 1: "First"}, judge_url=judge.url))["relative"] == 50
    assert (
        "[Context]\nPicture 1.\n\n[Question]\nWhy 1?\n\n[Bot 1]\nBecause 1.\n\n[End of Bot 1]\n\n"
        "[Bot 2]\nFirst\n\n[End of Bot 2]\n\n[System]\nTwo marks.\n\n"
    ) in map(asked, judge.requests)


def test_mmvet_asks_again_ever_warmer_and_then_gives_zero(grade, serve):
    judge = serve(lambda request: completion("0.5 of" if "1 <AND> 2 | One | " in asked(request) else "1.5"))
    result = grade("mmvet", {1: "One", 2: "Two"}, judge_url=judge.url)
    expected = {"total": 25, "capability/math": 50, "capability/ocr": 25, "set/math_ocr": 50, "set/ocr": 0}
    assert (values(result), result["unparsed"]) == (expected, 1)
    again = [request.json["temperature"] for request in judge.requests if asked(request).endswith("(digit): ")]
    assert again == [0, 0.5, 1, 1.5]


def test_docvqa_keeps_a_similarity_of_one_half(grade):
    assert values(grade("docvqa", {11: "PAxx", 12: "$94 "})) == {"anls": 75, "type/form": 75, "type/table": 100}


def test_cvbench_weighs_its_sources(grade):
    result = grade("cvbench", {0: "Both", 1: "The answer is (B).", 2: "2", 3: "A"})
    found = values(result)
    assert (found["accuracy"], found["2d"], found["3d"], found["pooled"], result["unparsed"]) == (37.5, 75, 0, 50, 1)


def test_cvbench_gives_no_overall_figure_for_one_half(tmp_path, grade):
    found = values(grade("cvbench", {3: "B"}, official("cvbench", tmp_path / "cv") / "test_3d.jsonl"))
    assert (found["accuracy"], found["3d"]) == (None, 100)


FAITH_ANSWERS = {
    f"{id}/{way}": text
    for id, texts in {1000: ["Two.", "cat", "Cat."], 1001: ["snow", "snow", "cat"], 2000: ["dog", "bus", "cat"]}.items()
    for way, text in zip(("base", "corrupted", "text"), texts, strict=True)
}


def test_blind_faith(grade):
    expected = {"base": 100, "corrupted": 100 / 3, "ratio": 100 / 3, "text_preference": 50, "text_only": 0}
    assert values(grade("blind-faith", FAITH_ANSWERS)) == pytest.approx(expected)


def test_blind_faith_by_the_papers_protocol_needs_the_ten_answers(tmp_path, grade):
    with pytest.raises(VisgainError, match="ten answers"):
        grade("blind-faith", FAITH_ANSWERS, protocol="paper")
    ten = {1000: ["2"] * 10, 1001: ["no"] * 2 + ["yes"] * 8, 2000: ["cat"] * 10}
    notes = [{"question_id": id, "answers": [{"answer": a, "answer_id": 1} for a in each]} for id, each in ten.items()]
    write_json(tmp_path / "blind-faith" / "v2_mscoco_val2014_annotations.json", {"annotations": notes})
    assert values(grade("blind-faith", FAITH_ANSWERS, protocol="paper"))["base"] == pytest.approx((100 + 60 + 0) / 3)


def interval(groups, hits):
    counts = [{"hit": hit} for hit in hits]
    return resample(list(map(str, groups)), counts, lambda totals: totals.means, GradeSettings())["hit"]


def test_intervals_resample_images_not_answers():
    once, repeated = (with_interval(interval(list(range(100)) * n, [0, 1] * 50 * n)) for n in (1, 18))
    assert once == repeated == pytest.approx({"value": 0.5, "low": 0.4, "high": 0.6}, abs=0.015)


def test_differences_are_paired(tmp_path):
    questions = [{"questionId": id, "question": "?", "answers": ["a"], "image": f"{id}.png"} for id in range(100)]
    data = write_json(tmp_path / "val.json", {"data": questions})
    better, worse = (
        write_json(
            tmp_path / f"{right}.json", [{"questionId": id, "answer": "ab"[id >= right]} for id in range(100)][::step]
        )
        for right, step in ((55, 1), (50, -1))
    )
    result = visgain.grade("docvqa", data, better, against=worse)
    assert result["metrics"]["anls"]["low"] < 50
    assert result["differences"]["anls"] == pytest.approx({"value": 5, "low": 1, "high": 9.5}, abs=0.6)
    json.dumps(result, allow_nan=False)
