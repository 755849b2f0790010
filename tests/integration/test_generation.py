"""`visgain eval` with tiny models: the answers, their cache, and every benchmark from its files to its result."""

import json
import random

import polars as pl
import pytest
import torch
from typer.testing import CliRunner

import visgain
from tests.benchmark_files import mmbench_rows, official, on_the_hub, write_tsv
from tests.plain import Plain
from tests.samples import picture, png, read_lines, write_json
from tests.servers import completion
from tests.tiny import ONE_TILE
from visgain import VisgainError
from visgain.analysis.distribution import vig_without_stops, write_answered
from visgain.cli import app
from visgain.data.records import parse_record
from visgain.decoding import answering
from visgain.evaluation import generate
from visgain.evaluation.questions import store_questions
from visgain.evaluation.source import Source
from visgain.models import loading
from visgain.models.chat import template_text
from visgain.run import QuestionFolder
from visgain.settings import BENCHMARKS, QuestionSettings

REFERENCES = {
    "blind-faith": {"2", "No", "Dog"},
    "chair": {"A man and his dog.", "A road."},
    "cvbench": {"B"},
    "docvqa": {"Paul", "$94"},
    "llava-wild": {"Because 1.", "Because 2."},
    "mmbench": {"A", "B", "C"},
    "mmhal": {"The dog is black."},
    "mmvet": {"1, 2", "A"},
    "pope": {"Yes", "No"},
}
VERDICTS = {"gpt-4-0314": "8 6\nRating: 4", "gpt-4-0613": "0.5", "gpt-4o-mini": "A"}


@pytest.fixture
def evaluate(tmp_path, idefics3, assets):
    def evaluated(name, data, model=idefics3, settings=None, **options):
        one_tile = {"model.image_options": ONE_TILE} if model == idefics3 else {}
        options = {"out": tmp_path / "out", "max_new_tokens": 6, "assets": assets} | options
        return visgain.eval(
            model, name, data, settings={"model.device": "cpu", **one_tile, **(settings or {})}, **options
        )

    return evaluated


@pytest.fixture
def varied(tmp_path):
    """Questions of many lengths about three images, in no order. Each is also asked with no image."""
    rng, words = random.Random(0), ["red", "circle", "star", "What", "colour", "is", "the", "top", "left", "?"]
    for seed in (1, 2, 3):
        (tmp_path / f"COCO_val2014_{seed:012d}.jpg").write_bytes(png(seed))
    table = [
        {"question_id": rng.choice([1, 1, 2, 3]) * 1000 + n, "question": " ".join(rng.choices(words, k=3 * n + 1))}
        | {"response": ["A star."], "original_ans": ["red"]}
        for n in range(6)
    ]
    return write_json(tmp_path / "varied.json", table)


@pytest.mark.parametrize(("family", "batch_size"), [("idefics3", 1), ("idefics3", 5), ("idefics3", 64), ("llava", 4)])
def test_answers_equal_a_plain_generate_loop(evaluate, varied, request, monkeypatch, family, batch_size):
    model = request.getfixturevalue(family)
    plain = Plain(model, template_text("vicuna_v1") if family == "llava" else None)
    # A random model seldom stops. With more stop tokens, answers end at different steps and slots change hands.
    stops = [plain.processor.tokenizer.eos_token_id, *range(20, 300, 9)]
    plain.model.generation_config.eos_token_id = stops
    monkeypatch.setattr(loading.Vlm, "stop_token_ids", stops)
    monkeypatch.setattr("visgain.decoding.slots.GROWTH", 2)
    result = evaluate("blind-faith", varied, model, {"generate.batch_size": batch_size}, max_new_tokens=12)

    lengths, cut_off = set(), 0
    for row in read_lines(varied.parent / "out" / "blind-faith.jsonl"):
        image = None if row["question_id"].endswith("/text") else picture(int(row["question_id"][0]))
        ids = plain.answer(row["prompt"], image, 12)
        written = [id for id in ids if id not in stops]
        assert row["text"] == plain.processor.decode(written, skip_special_tokens=True).strip()
        lengths.add(len(ids))
        cut_off += written == ids
    assert len(lengths) > 3
    assert result["hit_limit"] == cut_off


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_gives_its_reference_answers_as_records(tmp_path, name):
    store_questions(name, Source(QuestionSettings(data=official(name, tmp_path / "data"))), tmp_path / "asked")
    data = write_answered(name, QuestionFolder(tmp_path / "asked"), 100, tmp_path / "answered")
    assert {parse_record(entry).turns[1]["text"] for entry in json.loads(data.read_text())} == REFERENCES[name]


def test_the_end_of_turn_after_a_reference_answer_does_not_count():
    scores = {
        "position": [0, 1],
        "gains": [[1.5, -9.0], [1.0, 0.0, -9.0]],
        "stops": [[False, True], [False, False, True]],
    }
    assert vig_without_stops(pl.LazyFrame(scores)).to_list() == [1.5, 0.5]


def test_each_image_and_its_prefix_go_through_the_model_once(evaluate, tmp_path, monkeypatch):
    tiles, image_tokens, pack_rows, load = [], [], answering.pack_rows, loading.load_vlm

    def watched(settings):
        vlm = load(settings)
        vlm.tower.post_layernorm.register_forward_hook(lambda *_: tiles.append(1))
        return vlm

    def counted(vlm, rows, unshare_last_token):
        packing, inputs = pack_rows(vlm, rows, unshare_last_token)
        image_tokens.append(int((packing.symbols < 0).sum()))
        return packing, inputs

    monkeypatch.setattr(loading, "load_vlm", watched)
    monkeypatch.setattr(answering, "pack_rows", counted)
    result = evaluate("pope", official("pope", tmp_path / "pope"), settings={"score.feature_budget_gb": 0})
    assert (result["questions"], result["generated"]) == (12, 8)  # the splits share their present objects
    assert (len(tiles), sum(image_tokens)) == (2, 2 * 4)


def test_an_interrupted_evaluation_goes_on_where_it_stopped(evaluate, varied, monkeypatch, tmp_path):
    answer_all = generate.answer_all

    def interrupted(*arguments):
        answers = answer_all(*arguments)
        yield from (next(answers) for _ in range(7))
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(generate, "answer_all", interrupted)
        evaluate("blind-faith", varied)
    assert [evaluate("blind-faith", varied)["generated"] for _ in range(2)] == [11, 0]
    monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "cold"))
    assert evaluate("blind-faith", varied, out=tmp_path / "whole")["generated"] == 18
    assert read_lines(tmp_path / "out" / "blind-faith.jsonl") == read_lines(tmp_path / "whole" / "blind-faith.jsonl")
    assert evaluate("blind-faith", varied, max_new_tokens=7)["generated"] == 18


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_from_its_files_to_its_result(evaluate, tmp_path, assets, serve, name):
    judge, data = serve(lambda request: completion(VERDICTS[request.json["model"]])), official(name, tmp_path / "data")
    result = evaluate(name, data, judge_url=judge.url)
    assert result["decoding"]["max_new_tokens"] == 6
    assert result["headline"]
    assert result["unparsed"] >= 0
    assert all(metric.keys() == {"value", "low", "high"} for metric in result["metrics"].values())

    command = [
        "grade",
        name,
        "--data",
        data,
        "--answers",
        result["answers"],
        "--assets",
        assets,
        "--judge-url",
        judge.url,
    ]
    again = json.loads(CliRunner().invoke(app, [*map(str, command), "--json"]).stdout)
    assert again == {key: result[key] for key in result.keys() - {"answers", "generated", "from_cache", "seconds"}}
    assert again == json.loads((tmp_path / "out" / f"{name}.result.json").read_text())
    assert next(iter(result["headline"].values())) in CliRunner().invoke(app, list(map(str, command))).stdout

    if files := on_the_hub(name):  # the same questions about the same images, so nothing is left to generate
        for path, content in files.items():
            (tmp_path / "hub" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "hub" / path).write_bytes(content)
        copy = evaluate(name, tmp_path / "hub", judge_url=judge.url)
        assert (copy["generated"], copy["questions"]) == (0, result["questions"])
        assert [each["value"] for each in copy["metrics"].values()] == [e["value"] for e in result["metrics"].values()]


def test_answers_that_can_not_be_graded_are_still_saved(evaluate, tmp_path, serve):
    data = official("mmvet", tmp_path / "data")
    result = evaluate("mmvet", data)
    assert (result["not_graded"].partition(":")[0], result["metrics"]) == ("not judged", {})
    assert list(json.loads((tmp_path / "out" / "mmvet.json").read_text())) == ["v1_1", "v1_2"]
    with pytest.raises(VisgainError, match=r"The answers are in .*failed/mmvet\.json"):
        evaluate("mmvet", data, out=tmp_path / "failed", judge_url=serve(lambda _: (400, {})).url)
    assert (tmp_path / "failed" / "mmvet.json").exists()
    unlabelled = write_tsv(tmp_path / "test.tsv", [row | {"answer": ""} for row in mmbench_rows()])
    assert "server scores the test split" in evaluate("mmbench", unlabelled)["not_graded"]


def test_the_command_keeps_each_evaluation_in_a_folder_of_its_own(tmp_path, idefics3, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["eval", str(idefics3), "--benchmark", "mmbench", "--data", str(official("mmbench", tmp_path / "data"))]
    whole = json.loads(CliRunner().invoke(app, [*command, "--max-new-tokens", "2", "--json"]).stdout)
    sampled = CliRunner().invoke(app, [*command, "--max-new-tokens", "2", "--sample", "1"]).stdout
    assert (whole["images"], "questions on 1 images" in sampled) == (2, True)
    assert len(list(tmp_path.glob("evaluations/*/mmbench.jsonl"))) == 2


def test_an_out_folder_never_replaces_the_benchmarks_own_file(evaluate, tmp_path):
    data = official("mmhal", tmp_path / "data")
    questions = (data / "response_template.json").rename(data / "mmhal.json")
    with pytest.raises(VisgainError, match="not a file as visgain wrote it"):
        evaluate("mmhal", questions, out=data)


def test_mistakes_are_named_before_the_model_is_loaded(evaluate, tmp_path):
    data = official("pope", tmp_path / "data")
    for options, message in [
        ({"name": "poppe"}, "no benchmark is named 'poppe'"),
        ({"protocol": "opera"}, "pope has no protocol 'opera'"),
        ({"images": tmp_path / "assets"}, r"missing image: .*assets/1\.png"),
        ({"name": "mmvet"}, "holds none of mm-vet.json"),
        ({"data": tmp_path / "nowhere"}, "nowhere does not exist"),
    ]:
        with pytest.raises(VisgainError, match=message):
            evaluate(**{"name": "pope", "data": data, "model": "/no/such/model"} | options)


def test_the_context_bounds_an_answer_and_a_longer_question_is_named(evaluate, varied, tmp_path):
    assert (
        evaluate("chair", official("chair", tmp_path / "d"), settings={"model.max_length": 40}, max_new_tokens=999)[
            "hit_limit"
        ]
        == 2
    )
    with pytest.raises(VisgainError, match=r"question \d+/\w+ of blind-faith can't be asked: .* limit of 40"):
        evaluate("blind-faith", varied, settings={"model.max_length": 40})


def test_a_model_that_has_diverged_gives_no_answers(evaluate, varied, idefics3, tmp_path):
    plain = Plain(idefics3)
    torch.nn.init.constant_(plain.model.model.text_model.norm.weight, float("nan"))
    for part in (plain.model, plain.processor):
        part.save_pretrained(tmp_path / "diverged")
    with pytest.raises(VisgainError, match="not finite"):
        evaluate("blind-faith", varied, tmp_path / "diverged")
