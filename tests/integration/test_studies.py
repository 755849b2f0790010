"""Studies: their plan, their intervals, the search for planted faults, and one run of it all."""

import json

import numpy as np
import polars as pl
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import visgain
from tests.parity import plain_for
from tests.samples import picture, record, rows
from tests.workspaces import call, edit
from visgain import VisgainError
from visgain.analysis import planted
from visgain.analysis.similarity import similarities
from visgain.recipes.conversations import Mention, description_record
from visgain.settings import ModelSettings, parse_settings
from visgain.studies.plan import comparisons, plan_study
from visgain.studies.pooling import pooled


def test_with_no_doubt_about_the_images_the_interval_is_students():
    values = [3.0, 5.0, 10.0]
    estimate = pooled([np.full(50, value) for value in values])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate["value"], estimate["seeds"]) == (6, values)
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected)


@pytest.mark.parametrize("of_seeds", [0.1, 1, 10])
def test_intervals_cover_the_truth_whether_seeds_or_images_vary_more(of_seeds):
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        images = random.normal() + np.append(0, random.normal(size=200))
        estimate = pooled([images + random.normal(0, of_seeds) for _ in range(3)])
        covered += estimate["low"] <= 0 <= estimate["high"]
    assert 0.91 < covered / 400 < 0.985


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(1, 3)), max_size=12))
def test_auroc_counts_the_pairs_that_are_in_order(items):
    suspicion, is_faulty, weights = map(np.array, zip(*items, (2, True, 1), (2, False, 1), strict=True))
    faulty, sound = (np.repeat(suspicion[own], weights[own]) for own in (is_faulty, ~is_faulty))
    expected = stats.mannwhitneyu(faulty, sound).statistic / (len(faulty) * len(sound))
    assert planted.auroc(suspicion, is_faulty, weights[None]) == pytest.approx([expected])


@pytest.fixture(scope="module")
def siglip(tmp_path_factory, idefics3):
    tokenizer = transformers.AutoTokenizer.from_pretrained(idefics3)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=small | {"vocab_size": len(tokenizer), "max_position_embeddings": 16},
        vision_config=small | {"image_size": 16, "patch_size": 8},
    )
    transformers.set_seed(0)
    transformers.SiglipModel(config).save_pretrained(folder := tmp_path_factory.mktemp("siglip"))
    images = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder)
    return folder


def test_similarity_is_the_models_own(siglip):
    pairs = pl.DataFrame(
        {"image": ["1", "2", "1", "1"], "text": ["A star.", "A star.", "A red circle. " * 9, "A star."]}
    )
    found = similarities(pairs, lambda key: picture(int(key)), ModelSettings(name=str(siglip)), torch.device("cpu"))
    inputs = transformers.AutoProcessor.from_pretrained(siglip)(
        text=pairs["text"].to_list(),
        images=[picture(int(key)) for key in pairs["image"]],
        **{"padding": "max_length", "max_length": 16, "truncation": True, "return_tensors": "pt"},
    )
    own = transformers.AutoModel.from_pretrained(siglip)(inputs["input_ids"], inputs["pixel_values"])
    assert found.to_list() == pytest.approx((own.image_embeds * own.text_embeds).sum(1).tolist(), abs=1e-5)


def test_a_false_object_is_judged_by_its_own_tokens(score, idefics3, siglip, monkeypatch):
    pieces = ["The image shows a ", Mention("circle", "circle", True), " and a ", Mention("star", "star", False), "."]
    run = score([description_record("one", "a.png", "Describe it.", pieces), record("b.png", "What?", "A star.")])
    seen, detection = [], planted.detection
    monkeypatch.setattr(planted, "detection", lambda table, *rest: seen.append(table) or detection(table, *rest))
    values = {"model": {"name": str(idefics3)}, "analyse": {"planted": {"x": {"similarity": str(siglip)}}}}
    found = planted.analyse_planted(run, "x", parse_settings(values))

    scored, decode = rows(run.scores)[0], plain_for(idefics3).processor.decode
    sums = {decode(scored["token_ids"][:n]).strip(): sum(scored["gains"][:n]) for n in range(len(scored["gains"]))}
    before = {"circle": "The image shows a", "star": "The image shows a circle and a"}
    gain_of = {name: sums[f"{text} {name}"] - sums[text] for name, text in before.items()}
    assert seen[0]["gain"].to_list() == pytest.approx([gain_of["circle"], gain_of["star"]], abs=1e-4)
    assert list(found) == ["False object, its own tokens"]
    assert found["False object, its own tokens"]["VIG"] == (gain_of["star"] < gain_of["circle"])
    with pytest.raises(VisgainError, match="needs both faulty and sound records"):
        planted.analyse_planted(score(out="unmarked"), "x", parse_settings(values))


def test_each_seed_reaches_alignment_and_every_arm_and_the_control_may_be_borrowed(tmp_path):
    visgain.init(
        tmp_path, recipe="scenes-study", settings={"study.conditions.tuned": {"tune.scorer": {}, "run_arms": ["vig"]}}
    )
    replicates = plan_study(tmp_path)
    assert len({each.variant.root for each in replicates}) == len(replicates) == 12
    for each in replicates:
        settings = each.variant.settings
        assert {settings.align["tiny"].seed, *(settings.arms[arm].seed for arm in settings.run_arms)} == {each.seed}
        assert [entry.seed for entry in settings.tune.values()] == [each.seed] * (each.condition == "tuned")
        assert all("test" in own.data.parts and own.sample >= 1000 for own in settings.questions.values())
    assert {("clean/vig", "clean/full"), ("tuned/vig", "faulty/full")} < set(comparisons(replicates, []))


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"seeds": [1, 1]}, "names a seed twice"),
        ({"pairs": [["main/vig", "main/random"]]}, "names main/random"),
        ({"conditions": {"a": {"train.epoch": 2}}}, "train.epoch: no such setting"),
        ({"conditions": {"a": {}, "b": {"run_arms": ["vig"], "questions.pope.seed": 1}}}, "need the same `questions`"),
    ],
)
def test_a_fault_in_the_plan_shows_before_any_work(tmp_path, study, message):
    visgain.init(tmp_path, settings={"study": study})
    with pytest.raises(VisgainError, match=message):
        plan_study(tmp_path)


def test_a_study_pools_what_its_runs_graded(workspace, siglip):
    changes = {"study.seeds": [0, 1], "study.pairs": [["main/vig", "main/base"]]}
    edit(workspace, changes | {"analyse.planted.noise": {"similarity": str(siglip)}})
    call(workspace, "python", "-m", "flows.study")
    figures = json.loads((workspace / "data/study/results.json").read_text())
    grades = [json.loads((workspace / run["folder"] / "data/run/grades.json").read_text()) for run in figures["runs"]]
    words = [own["arms"]["vig"]["chair"]["metrics"]["words"]["value"] for own in grades]
    gaps = [own["differences"]["vig - base"]["chair"]["words"]["value"] for own in grades]
    assert figures["arms"]["main/vig"]["chair"]["words"]["seeds"] == words
    assert figures["differences"]["main/vig - main/base"]["chair"]["words"]["value"] == pytest.approx(np.mean(gaps))
    assert len({run["folder"] for run in figures["runs"]}) == 2
    assert "Finding planted faults, main/noise" in (workspace / "data/study/results.md").read_text()
