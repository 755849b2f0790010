"""The default rule, on runs whose faults are planted in their gains."""

import tempfile
from collections import Counter
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visgain
from tests.samples import record, rows
from tests.scored_runs import Answer, read_masks, split_tokens, write_run
from visgain import VisgainError
from visgain.selection.sentences import KINDS, measure_sentences
from visgain.settings import Arm
from visgain.tables import read_facts, write_table

SENTENCE = "There is a red circle here."
SUPPORTED = [0, 0, 0, 2, 3, -0.5, 0]  # the gain of each of its tokens
UNSUPPORTED = [0, 0, 0, -0.5, -2, 0, 0]
UNRELATED = [0, 0.2, -0.5, -1, -2, 0.3, 0]


def build_description(*sentence_gains, losses=0.5):
    return [Answer(" ".join([SENTENCE] * len(sentence_gains)), np.concatenate(sentence_gains), losses)]


def build_clean_records(count=24):
    """A bare answer's stop token has the large negative gain that it has with an instruction-tuned scorer."""
    rng = np.random.default_rng(0)
    records = [build_description(*np.add(SUPPORTED, rng.normal(0, 0.05, (3, 7)))) for _ in range(count)]
    records += [[Answer("Yes", rng.uniform(1, 3), 0.2, stop_gain=-3)] for _ in range(count)]
    records += [[Answer("No", rng.uniform(0, 0.4), 0.1, stop_gain=-9)] for _ in range(count)]
    return records + [[Answer("Dog", rng.uniform(2, 6), 0.3, stop_gain=-5)] for _ in range(count)]


def select_last(directory, *records, **options):
    """Select among clean records and then `records`, and return the selection's rows for the latter."""
    run, _ = write_run(directory, [*build_clean_records(), *records], **options)
    visgain.select(directory)
    masks = read_masks(run)
    return [row | {"active": masks.get(row["position"])} for row in rows(run.selection("vig"))[-len(records) :]]


@pytest.mark.parametrize("has_losses", [True, False])
def test_clean_records_lose_nothing_whatever_their_stop_tokens_gain(tmp_path, has_losses):
    write_run(tmp_path, [*build_clean_records(), []], has_losses=has_losses)
    result = visgain.select(tmp_path)
    assert (result["records_kept"], result["text_only"], result["tau"]) == (96, 1, None)
    assert result["tokens_active"] == result["tokens_total"]


@pytest.mark.parametrize("has_losses", [True, False])
def test_each_fault_is_removed_with_its_reason(tmp_path, has_losses):
    wrong_image, false_middle, false_last, false_yes, second_turn = select_last(
        tmp_path,
        build_description(*[UNRELATED] * 3),
        build_description(SUPPORTED, UNSUPPORTED, SUPPORTED),
        build_description(SUPPORTED, SUPPORTED, UNSUPPORTED),
        [Answer("Yes", -1, 4)],
        [Answer("Yes", 2, 0.1), Answer("No, it is not.", [-2, 0, 1, 1, 1, 0], 3)],
        has_losses=has_losses,
    )
    assert (wrong_image["kept"], wrong_image["reason"], wrong_image["active"]) == (False, "wrong_image", None)
    assert (false_yes["kept"], false_yes["reason"]) == (False, "contradicted")
    assert false_middle["active"] == [True] * 7 + [False] * 7 + [True] * 8
    assert false_last["active"] == [True] * 14 + [False] * 8  # a stop token follows its sentence
    assert second_turn["active"] == [True] * 2 + [False] * 7
    [masked] = false_middle["masked_sentences"]
    assert (masked["turn"], masked["start"], masked["end"], masked["reason"]) == (1, 27, 55, "unsupported")
    assert [(item["turn"], item["reason"]) for item in second_turn["masked_sentences"]] == [(3, "contradicted")]


def test_an_uncertain_no_stays_and_an_uncertain_yes_goes_only_without_gain(tmp_path):
    results = select_last(tmp_path, [Answer("No", -0.2, 0.9)], [Answer("Yes", 0.2, 0.9)], [Answer("Yes", 2, 0.9)])
    assert [row["reason"] for row in results] == [None, "habitual_yes", None]


def test_text_that_is_predicted_or_needs_no_image_or_is_hard_but_supported_stays(tmp_path):
    results = select_last(
        tmp_path,
        build_description(SUPPORTED, [0, 0, 0, 0, -0.3, 0, 0], SUPPORTED, losses=[0, 0, 0, 0, 0.4, 0, 0]),
        build_description(*[[0.0] * 7] * 3, losses=0.1),
        build_description(*[SUPPORTED] * 3, losses=12),
    )
    assert all(row["kept"] and all(row["active"]) for row in results)


def test_each_source_has_its_own_threshold(tmp_path):
    rng = np.random.default_rng(0)
    hard = [build_description(SUPPORTED, np.add(UNSUPPORTED, rng.uniform(-0.01, 0.01)), SUPPORTED) for _ in range(20)]
    easy = [*build_clean_records(200)[:200], build_description(SUPPORTED, UNSUPPORTED, SUPPORTED)]
    write_run(tmp_path, hard + easy, ["hard"] * len(hard) + ["easy"] * len(easy))
    sources = visgain.select(tmp_path)["retention"]["sources"]
    assert {name: own["tokens_total"] - own["tokens_active"] for name, own in sources.items()} == {"hard": 0, "easy": 7}


def test_a_scorer_that_fails_most_of_a_source_removes_nothing_there(tmp_path, capsys):
    blind = [[Answer("No", 0.1 * (-1) ** index, 8)] for index in range(30)]
    blind += [build_description(*[UNRELATED] * 3)] * 25
    clean = [*build_clean_records(), [Answer("No", -0.1, 8)]]
    write_run(tmp_path, blind + clean, ["blind"] * len(blind) + ["clean"] * len(clean))
    sources = visgain.select(tmp_path)["retention"]["sources"]
    assert {name: own["records_total"] - own["records_kept"] for name, own in sources.items()} == {
        "blind": 0,
        "clean": 1,
    }
    assert "note: 40 records or answers fail their test and stay" in capsys.readouterr().err


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 3.5 m high.", " Is it?!", ' "It is."', " So"],
        ["1. A dog", "\n2. A cat.", "\n\n3. A cow"],
        ["... so it is", "\nYes"],
        ["有一只猫。", "它是黑色的"],
        ["?!"],
    ],
)
def test_answers_split_at_their_sentence_ends(tmp_path, sentences):
    text = "".join(sentences)
    run, _ = write_run(tmp_path, [[], [Answer("First", 1), Answer(text, 1)]])
    table = measure_sentences(run)[1].filter(turn=3)
    actual = [text[start:end] for start, end in table.select("start", "end").iter_rows()]
    assert [part.strip(' "') for part in actual] == [part.strip(' "') for part in sentences]
    assert table["token_count"].sum() == len(split_tokens(text)) + 1


def test_only_word_tokens_are_measured_and_a_sentence_has_its_kind(tmp_path):
    answers = [Answer("No.", [1, -7], stop_gain=-9), Answer("No one is in there.", [-5, 2, 2, 2, 2, -7])]
    answers += [Answer("yes, a dog", [3, -7, -7, -7]), Answer("(A) cat", [-7, 4, -7, 4])]
    records, sentences = measure_sentences(write_run(tmp_path, [[answer] for answer in answers])[0])
    assert [KINDS[kind] for kind in sentences["kind"]] == ["no", "sentence", "yes", "short"]
    assert sentences["gain"].to_list() == pytest.approx([1, 2, 3, 4])
    assert records["word_gain"].to_list() == pytest.approx([1, 0.6, -11 / 3, 4])


def test_a_share_is_taken_evenly_from_each_source_length_and_answer(tmp_path):
    records = build_clean_records(20)
    run, scores = write_run(tmp_path, records * 2, ["coco"] * len(records) + ["gqa"] * len(records))
    assert visgain.select(tmp_path, keep=0.5)["records_kept"] == 80
    kept = set(read_masks(run))
    assert Counter(position // 40 for position in kept) == dict.fromkeys(range(8), 10)
    no_answers = sorted(scores[40:60], key=lambda row: -row["gains"][0])
    assert {row["position"] for row in no_answers[:10]} <= kept


def test_a_share_drops_the_failed_records_first_and_is_exact_with_a_source_for_each_record(tmp_path):
    records = [build_description(*[UNRELATED] * 3), [Answer("Yes", -1, 4)], *build_clean_records()]
    for sources in (None, [str(index) for index in range(len(records))]):
        run, _ = write_run(tmp_path, records, sources)
        assert visgain.select(tmp_path, keep=0.96)["records_kept"] == 95
        reasons = [row["reason"] for row in rows(run.selection("vig"))]
        assert (reasons[:2], reasons.count("rank")) == (["wrong_image", "contradicted"], 1)


texts = st.sampled_from(["Yes", "No.", "A dog", "?", SENTENCE, f"{SENTENCE} {SENTENCE}\nSo", "Yes, a dog. And a cat."])
gains = st.lists(st.sampled_from([-3.0, -0.5, 0.0, 0.25, 4.0]), min_size=1, max_size=5)
answers = st.lists(st.builds(Answer, texts, gains, st.sampled_from([0.0, 0.9, 3.0])), max_size=3)
options = st.sampled_from([{}, {"keep": 0.5}, {"keep": 1}, {"budget": 70}, {"keep": 0.4, "by_source": True}])


@settings(max_examples=30)
@given(st.lists(answers, min_size=1, max_size=12).filter(any), options, st.sampled_from(["sentences", "shuffled"]))
def test_masks_hold_exactly_the_stored_decisions_in_any_batches(records, options, tokens):
    with tempfile.TemporaryDirectory() as directory, patch("visgain.selection.evidence.MIN_GROUP_SIZE", 3):
        run, scores = write_run(directory, records, [str(index % 2) for index in range(len(records))])
        options = options | {"settings": {"arms.vig.tokens": tokens}}
        try:
            result = visgain.select(directory, **options)
        except VisgainError as error:
            assert "is too small" in str(error)
            return
        masks, selection = read_masks(run), rows(run.selection("vig"))
        with (
            patch("visgain.selection.answer_tokens.BATCH_RECORDS", 2),
            patch("visgain.selection.tokens.BATCH_RECORDS", 3),
        ):
            assert visgain.select(directory, **options) == result
        assert read_masks(run) == masks
    expected = {}
    for row, decision in zip(scores, selection, strict=True):
        assert decision["kept"] == (decision["reason"] is None)
        active = np.ones(len(row["gains"]), bool)
        for sentence in decision["masked_sentences"] or []:
            active[sentence["first_token"] : sentence["first_token"] + sentence["token_count"]] = False
        if decision["kept"]:
            expected[row["position"]] = active.tolist() or None
    assert masks == expected
    assert all(active is None or any(active) for active in masks.values())
    if tokens == "sentences":
        assert result["tokens_active"] <= options.get("budget", result["tokens_total"])


def test_the_shuffled_control_has_the_size_of_the_default_and_other_sentences(tmp_path):
    faulty = [build_description(SUPPORTED, UNSUPPORTED, SUPPORTED)] * 6 + [build_description(*[UNRELATED] * 3)] * 4
    run, _ = write_run(tmp_path, build_clean_records() + faulty)
    default = visgain.select(tmp_path)
    assert default["tokens_total"] - default["tokens_active"] == 6 * 7 + 4 * 22
    drawn = []
    for seed in (0, 0, 1):
        control = visgain.select(tmp_path, arm="c", settings={"arms.c.tokens": "shuffled", "arms.c.seed": seed})
        assert 0 <= control["tokens_active"] - default["tokens_active"] < 8
        assert {*control["retention"]["reasons"]["records"], *control["retention"]["reasons"]["sentences"]} == {
            "random"
        }
        drawn.append(read_masks(run, "c"))
    assert drawn[0] == drawn[1] != drawn[2] != read_masks(run)


def test_the_retention_counts_by_length_answer_and_reason(tmp_path):
    faults = [[Answer("Yes", -1, 4)], [Answer("Yes", 2, 0.1), Answer("No", -2, 3)]]
    write_run(tmp_path, build_clean_records() + faults)
    retention = visgain.select(tmp_path)["retention"]
    assert retention["answers"] == {"yes": {"total": 26, "active": 25}, "no": {"total": 25, "active": 24}}
    assert retention["reasons"] == {"records": {"contradicted": 1}, "sentences": {"contradicted": 1}}
    assert retention["lengths"] == {
        "1 to 4": {"records_total": 74, "records_kept": 73, "tokens_total": 150, "tokens_active": 146},
        "17 to 64": {"records_total": 24, "records_kept": 24, "tokens_total": 528, "tokens_active": 528},
    }


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, (None, "support", "sentences")),
        ({"keep": 0.5}, (0.5, "support", "sentences")),
        ({"tokens": "all"}, (None, "support", "all")),
        ({"tokens": "paper"}, (0.7, "vig", "paper")),
        ({"keep": 0.9, "token_tau": 0}, (0.9, "vig", "vig")),
        ({"records": "random"}, (0.7, "random", "vig")),
        ({"records": "visnec", "keep": None}, (0.7, "visnec", "all")),
    ],
)
def test_an_arm_fills_the_rules_that_it_leaves_out(rules, expected):
    arm = Arm(**rules)
    assert (arm.keep, arm.records, arm.tokens) == expected
    assert Arm(**arm.model_dump()) == arm


def test_an_arm_that_keeps_no_record_is_not_trained(score):
    run = score([record("a.png", "Is it?", "No")])
    table = pl.read_parquet(run.scores, glob=False).with_columns(pl.col("gains").list.eval(-pl.element().abs()))
    write_table(table, run.scores, **read_facts(run.scores))
    assert visgain.select(run.root)["records_kept"] == 0
    with pytest.raises(VisgainError, match="keeps no record"):
        visgain.train(run.root)


def test_a_token_rule_with_no_tau_to_use_is_refused(tmp_path):
    with pytest.raises(VisgainError, match="set `records: vig`"):
        visgain.select(tmp_path, settings={"arms.vig.records": "support", "arms.vig.tokens": "paper"})
