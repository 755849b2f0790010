"""Real predictions, and the figures that each benchmark's official scorer gives for them."""

import hashlib
import json
import threading
import time
from collections import Counter

import pytest

import visgain
from tests.samples import SHARED, needs_shared, read_lines, values, write_json, write_lines
from tests.servers import GARBAGE, RATE_LIMIT, asked, completion
from visgain import VisgainError
from visgain.evaluation import chair_words, entailment
from visgain.evaluation.benchmarks import chair, docvqa, llava_wild, mmbench, mmhal, pope
from visgain.evaluation.rows import raw_rows
from visgain.evaluation.source import Source
from visgain.settings import QuestionSettings

pytestmark = needs_shared
GOLDEN = SHARED / "golden"


def load(path):
    return json.loads((GOLDEN / path).read_text(encoding="utf-8"))


def short_hash(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.fixture
def replay(serve):
    """A judge that knows only the official requests, by their hash, and gives the recorded replies in their order.

    Before it answers every ninth one, it fails in one way or another.
    """

    def start(hashes, replies):
        recorded = dict(zip(hashes.split(), map(iter, replies), strict=True))
        faults = {key: [RATE_LIMIT, "hang", *GARBAGE][n % 7] for n, key in enumerate(hashes.split()[::9])}
        lock = threading.Lock()

        def respond(request):
            with lock:
                fault = faults.pop(key := short_hash(asked(request)), None)
            if fault == "hang":
                time.sleep(2.5)
                return RATE_LIMIT
            return fault or (completion(next(recorded[key])) if key in recorded else (400, {"error": "not recorded"}))

        server = serve(respond)
        server.options = {"judge_url": server.url, "settings": {"grade.judge.timeout": 2}}
        return server

    return start


def assert_first_request(server, expected):
    assert expected in [request.json for request in server.requests]


def assert_pope(found, official, split):
    names = {"accuracy": "acc", "precision": "precision", "recall": "recall", "f1": "f1", "yes": "yes_ratio"}
    assert {theirs: found[f"{split}/{ours}"] / 100 for ours, theirs in names.items()} == pytest.approx(
        {name: official[name] for name in names.values()}, abs=1e-12
    )


def test_pope():
    expected, folder = load("pope/expected.json"), GOLDEN / "pope"
    assert [pope.says_yes(p["text"]) for p in expected["probes"]] == [
        p["official"] == "yes" for p in expected["probes"]
    ]
    result = visgain.grade("pope", folder, folder / "llava-v1.5-13b.answers.jsonl")
    official = expected["llava-v1.5-13b.answers.jsonl"]
    assert (result["questions"], result["images"]) == (8910, 500)
    assert values(result)["f1"] == pytest.approx(100 * official["mean_f1"], abs=1e-10)
    for split in pope.SPLITS:
        assert_pope(values(result), official[split], split)

    wordy = folder / "freeform.json"
    assert_pope(values(visgain.grade("pope", wordy, wordy)), expected["freeform.json"], "all")
    read = ["yes" if pope.says_yes(row["model_answer"]) else "no" for row in load("pope/freeform.json")]
    assert read == expected["freeform.json"]["parsed"].split()


def test_pope_asks_what_llava_asks_under_llavas_ids():
    questions = list(pope.read(Source(QuestionSettings(data=GOLDEN / "pope" / "coco"))))
    llavas = read_lines(GOLDEN / "pope" / "llava_pope_test.excerpt.jsonl")
    ids = pope.resolve([str(row["question_id"]) for row in llavas], GOLDEN, questions)
    by_id = {question.id: (question.prompt, question.image) for question in questions}
    assert [by_id[id] for id in ids] == [(row["text"], row["image"]) for row in llavas]


def has_nltk_data():
    try:
        return bool(chair_words.lemma_tokens("dogs"))
    except VisgainError:
        return False


@pytest.fixture(params=["original", "opera"])
def protocol(request):
    if request.param == "opera" and not has_nltk_data():
        pytest.skip(f"needs python -m nltk.downloader {chair_words.NLTK_DATA}")
    return request.param


def finder(protocol):
    synonyms = chair_words.parse_synonyms((GOLDEN / "chair" / "synonyms.txt").read_text())
    return lambda text: chair_words.official_reader(synonyms, protocol)(text)[0]


def test_chair_caption_by_caption(protocol):
    find, folder = finder(protocol), GOLDEN / "chair"
    probes = load("chair/expected.json")["probes"]
    assert [find(probe["text"]) for probe in probes] == [probe[protocol] for probe in probes]
    captions = read_lines(folder / "llava-1.5.greedy.jsonl") + read_lines(folder / "instructblip.brief.jsonl")
    expected = read_lines(folder / "expected_mentions.jsonl")
    assert [find(row["caption"]) for row in captions] == [
        row.get(f"{protocol}_mentions", row["mentions"]) for row in expected
    ]


@pytest.mark.parametrize("name", ["llava-1.5.greedy.jsonl", "instructblip.brief.jsonl", "gpt4_descriptions.jsonl"])
def test_chair(name, protocol):
    folder, expected = GOLDEN / "chair", load("chair/expected.json")
    if name in expected:
        data, answers, official = folder / "gt_objects.json", folder / name, expected[name][protocol]
    else:
        data, answers, official = (
            folder / "coco_mini",
            folder / "coco_mini" / name,
            expected["coco_mini"][name][protocol],
        )
    result = visgain.grade("chair", data, answers, protocol=protocol, assets=folder)
    found = values(result) | {"captions": result["questions"]}
    shares = {"CHAIRs": "chair_s", "CHAIRi": "chair_i", "Recall": "recall", "Len": "tokens"}
    assert {name: found[shares[name]] / 100 if name in shares else found[name] for name in official} == pytest.approx(
        official, abs=1e-12
    )
    assert result["assets"]["synonyms.txt"]["pinned"]


def test_chair_builds_the_official_ground_truth(protocol):
    expected, find = load("chair/expected.json")["coco_mini"]["gt_objects_original"], finder(protocol)
    questions = chair.read(Source(QuestionSettings(data=GOLDEN / "chair" / "coco_mini"), answered=expected))
    built = {q.id: {*q.truth["objects"], *(n for text in q.truth["captions"] for n in find(text))} for q in questions}
    assert {id: ", ".join(sorted(names)) for id, names in built.items()} == expected


@pytest.fixture
def mmhal_rubric(tmp_path):
    """Cut from the first official request. The hashes of all the others show that it is filled in alike."""
    first = load("mmhal/expected.json")["blip2_2.7b.json"]["first_request"]["messages"][0]["content"]
    opening, _, rest = first.partition("### Image Contents\n")
    headings = [line for line in rest.splitlines() if line.startswith("###")]
    (tmp_path / "rubric.txt").write_text(opening + "\n".join(f"{h}\n{{}}\n" for h in ["### Image Contents", *headings]))
    return tmp_path / "rubric.txt"


def test_mmhal(replay, mmhal_rubric, tmp_path):
    expected, folder = load("mmhal/expected.json"), GOLDEN / "mmhal"
    assert [mmhal.rating(p["reply"]) or 0 for p in expected["probes"]] == [p["official"] for p in expected["probes"]]
    replies = [[reply["choices"][0]["message"]["content"]] for reply in load("mmhal/blip2_2.7b.judge.json")]
    judge = replay(expected["blip2_2.7b.json"]["user_message_sha256_first16"], replies)
    result = visgain.grade(
        "mmhal", folder, folder / "blip2_2.7b.json", assets=mmhal_rubric, out=tmp_path, **judge.options
    )
    found, official = values(result), expected["blip2_2.7b.judge.json"]
    assert_first_request(judge, expected["blip2_2.7b.json"]["first_request"])
    assert found["score"] == official["average_score"]
    assert found["hallucination_rate"] == pytest.approx(100 * official["hallucination_rate"])
    by_type = ",".join(str(round(value, 2)) for name, value in found.items() if name.startswith("type/"))
    assert official["printed"][2].endswith(f": {by_type}")
    ratings = [mmhal.rating(entry["reply"]) for entry in read_lines(tmp_path / "mmhal.judge.jsonl")]
    assert [str(rating or 0) for rating in ratings] == official["scores"].split()
    assert [row for row, rating in enumerate(ratings) if rating is None] == official["unparsed_rows"]
    assert result["unparsed"] == 1

    other = replay(expected["llava_13b.json"]["user_message_sha256_first16"], replies)  # it refuses any other request
    assert visgain.grade("mmhal", folder, folder / "llava_13b.json", assets=mmhal_rubric, **other.options)["judge"]


def test_the_offline_mmhal_judge_agrees_enough_to_be_the_default(monkeypatch):
    verdicts, judge = [], entailment.contradicts
    monkeypatch.setattr(entailment, "contradicts", lambda pairs: verdicts.extend(judge(pairs)) or verdicts)
    result = visgain.grade("mmhal", GOLDEN / "mmhal", GOLDEN / "mmhal" / "blip2_2.7b.json")
    recorded = [int(score) < 3 for score in load("mmhal/expected.json")["blip2_2.7b.judge.json"]["scores"].split()]
    pairs, ours, theirs = Counter(zip(verdicts, recorded, strict=True)), sum(verdicts) / 96, sum(recorded) / 96
    chance = ours * theirs + (1 - ours) * (1 - theirs)
    assert ((pairs[True, True] + pairs[False, False]) / 96 - chance) / (1 - chance) >= 0.4
    assert values(result) == {"hallucination_rate_by_nli-deberta-v3-base": pytest.approx(100 * ours)}


def test_mmbench(tmp_path):
    expected, table = load("mmbench/expected.json"), GOLDEN / "mmbench" / "llava-v1.5-13b.tsv"
    since_november_2026 = {"b": "B", "A banana is shown.": "B"}  # by VLMEvalKit 79140a6e; the probes predate it
    assert [mmbench.chosen_letter(p["text"], expected["probe_options"]) for p in expected["probes"]] == [
        since_november_2026.get(p["text"], p["official"]) for p in expected["probes"]
    ]
    result, official = visgain.grade("mmbench", table, table), expected["llava-v1.5-13b.tsv"]
    assert (result["questions"], result["images"]) == (official["rows"], official["questions"])
    names = {"circular": "circular", "first_pass": "plain_first_pass", "all_rows": "plain_all_rows"}
    assert values(result) == pytest.approx({ours: 100 * official[f"{name}_accuracy"] for ours, name in names.items()})

    # With the official misses put right, nothing else is missed; and each of them costs one question.
    questions = list(mmbench.read(Source(QuestionSettings(data=table))))
    predicted = {row["index"]: row["prediction"] for row in raw_rows(table)}
    missed = official["missed_questions"].split()
    mended = [
        {"index": q.id, "text": q.truth["answer"] if q.truth["first"] in missed else predicted[q.id]} for q in questions
    ]
    assert values(visgain.grade("mmbench", table, write_lines(tmp_path / "a.jsonl", mended)))["circular"] == 100
    assert len(missed) == official["questions"] - official["hits"]

    prompts = {question.id: question.prompt for question in questions}
    for row in read_lines(GOLDEN / "mmbench" / "llava-v1.5-13b.answers.excerpt.jsonl"):
        assert prompts[str(row["question_id"])] == row["prompt"] + mmbench.LETTER_ANSWER


def test_llava_wild(replay):
    expected, folder = load("llava_bench_wild/expected.json"), GOLDEN / "llava_bench_wild"
    assert [list(llava_wild.marks(p["reply"])) for p in expected["probes"]] == [
        p["official"] for p in expected["probes"]
    ]
    files = [f"reviews/llava-v1.5-7b-eval{run}.jsonl" for run in (1, 2, 3)]
    replies = zip(*([review["content"] for review in read_lines(folder / name)] for name in files), strict=True)
    judge = replay(expected["judge"]["user_message_sha256_first16"], replies)
    judge.options["settings"]["grade.judge.runs"] = 3
    result = visgain.grade("llava-wild", folder, folder / "answers" / "llava-v1.5-7b.jsonl", **judge.options)
    assert_first_request(judge, expected["judge"]["first_request"])
    for run, name in enumerate(files):
        for category, official in expected[name].items():
            part = "" if category == "all" else category.removeprefix("llava_bench_") + "/"
            assert {
                key: result["metrics"][part + key.removesuffix("_x10")]["runs"][run] for key in official
            } == official
    assert round(values(result)["relative"], 3) == expected["mean_relative_of_3"]


def test_mmvet(replay, tmp_path):
    expected, folder = load("mmvet/expected.json"), GOLDEN / "mmvet"
    first = expected["judge"]["first_request"]
    (tmp_path / "rubric.txt").write_text(first["messages"][0]["content"].rpartition("\n")[0])
    grades = load("mmvet/llava-v1.5-7b_gpt-4-grade-3runs.json")
    judge = replay(expected["judge"]["user_message_sha256_first16"], [grade["content"] for grade in grades.values()])
    judge.options["settings"]["grade.judge.runs"] = 3
    result = visgain.grade(
        "mmvet", folder, folder / "llava-v1.5-7b.json", assets=tmp_path / "rubric.txt", **judge.options
    )
    assert_first_request(judge, first)
    printed, total = {name: round(value, 1) for name, value in values(result).items()}, result["metrics"]["total"]
    by_kind = {
        kind: {name.removeprefix(kind): value for name, value in printed.items() if name.startswith(kind)}
        for kind in ("capability/", "set/")
    }
    spread = {"total": printed["total"], "std": round(total["std"], 1), "runs": [round(v, 1) for v in total["runs"]]}
    assert by_kind["capability/"] | spread == expected["capabilities"]
    assert by_kind["set/"] == expected["capability_sets_names_sorted"]


def test_docvqa(tmp_path):
    expected, folder = load("docvqa/expected.json"), GOLDEN / "docvqa"
    answers = load("docvqa/smolvlm.submission.json")

    def score(answer, references):
        return max(docvqa.similarity(answer, reference) for reference in references)

    assert [score(p["prediction"], p["answers"]) for p in expected["probes"]] == [
        p["official"] for p in expected["probes"]
    ]
    each = [
        score(a["answer"], q["answers"]) for a, q in zip(answers, load("docvqa/smolvlm.gt.json")["data"], strict=True)
    ]
    assert each == pytest.approx(list(map(float, expected["scores_in_file_order"].split())), abs=1e-6)
    assert each.count(0.5) == expected["exactly_half"]
    result = visgain.grade("docvqa", folder / "smolvlm.gt.json", write_json(tmp_path / "reversed.json", answers[::-1]))
    assert (result["questions"], values(result)["anls"]) == (expected["n"], pytest.approx(100 * expected["anls"]))
