import functools
import math
import subprocess
import sys
import tempfile
from fractions import Fraction
from unittest.mock import Mock, patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import visgain
from tests.samples import MIXED, files_in
from tests.scored_runs import VIG_RULE, Answer, read_masks, write_run
from visgain import VisgainError
from visgain.selection.ranking import order_records
from visgain.selection.records import chooser, select_records
from visgain.settings import Arm
from visgain.tables import table_metadata

gain = st.sampled_from([-1.0, 0.0, 0.5]) | st.floats(-8, 8, width=32)  # with many ties
answers = st.lists(st.lists(gain, min_size=1, max_size=4), max_size=3)  # none for a text-only record
percent = st.integers(1, 100)
rules = st.sampled_from(["vig", "paper", "all"])


def choose_records(vig, arm):
    order = order_records(None, arm, pl.DataFrame({"position": range(len(vig)), "vig": vig}), None)
    kept, taus = chooser(vig, np.zeros(len(vig), int), order)(Fraction(str(arm.keep)))
    return kept, taus[0]


def scored_run(folder, records, sources=None, entries=None):
    """Each record is a list of answers, and each answer a list of gains. Returns the run and its scores."""
    answers = [[Answer("a " * (len(own) - 1), own[:-1], stop_gain=own[-1]) for own in record] for record in records]
    return write_run(folder, answers, sources, entries)


def expected_masks(scores, share, rule):
    ranked = sorted((row for row in scores if row["gains"]), key=lambda row: -row["vig"])
    kept = ranked[: math.ceil(share * len(ranked))]
    return {
        row["position"]: [
            rule == "all" or gain >= kept[-1]["vig"] or (rule == "vig" and stop)
            for gain, stop in zip(row["gains"], row["stops"], strict=True)
        ]
        for row in kept
    }


@given(st.lists(gain, min_size=1, max_size=120), percent)
def test_the_top_share_is_kept_with_ties_to_the_earlier_record(vig, percent):
    kept, tau = choose_records(np.array(vig), Arm(keep=percent / 100, records="vig"))
    expected = sorted(range(len(vig)), key=lambda index: (-vig[index], index))[: -(-percent * len(vig) // 100)]
    assert np.flatnonzero(kept).tolist() == sorted(expected)
    assert tau == min(vig[index] for index in expected)


def test_the_count_is_not_rounded_up_by_floating_point():
    assert choose_records(np.arange(100.0), Arm(keep=0.07, records="vig"))[0].sum() == 7


@given(st.lists(gain, min_size=1, max_size=40), percent, st.integers(0, 9))
def test_the_random_rule_keeps_as_many_and_ignores_the_scores(vig, percent, seed):
    arm = Arm(keep=percent / 100, records="random", seed=seed)
    kept, _ = choose_records(np.array(vig), arm)
    assert kept.sum() == choose_records(np.array(vig), Arm(keep=arm.keep, records="vig"))[0].sum()
    assert (kept == choose_records(-np.array(vig), arm)[0]).all()


def test_the_random_rule_follows_its_seed():
    draws = [choose_records(np.zeros(50), Arm(records="random", seed=seed))[0].tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]


@given(st.lists(answers, min_size=1, max_size=12).filter(any), percent, rules)
def test_masks_follow_their_rule(records, percent, rule):
    with tempfile.TemporaryDirectory() as folder, patch("visgain.selection.tokens.BATCH_RECORDS", 5):
        run, scores = scored_run(folder, records)
        metrics = visgain.select(folder, keep=percent / 100, settings=VIG_RULE | {"arms.vig.tokens": rule})
        masks = read_masks(run)

    expected = expected_masks(scores, Fraction(percent, 100), rule)
    ranked = [row for row in scores if row["gains"]]
    kept = [row for row in ranked if row["position"] in expected]
    tau = min(row["vig"] for row in kept)
    assert masks == expected | {row["position"]: None for row in scores if not row["gains"]}
    assert all(any(active) for active in expected.values())
    del metrics["retention"]
    assert metrics == {
        "tau": tau,
        "records_total": len(ranked),
        "records_kept": len(kept),
        "text_only": len(scores) - len(ranked),
        "tokens_total": sum(len(row["gains"]) for row in ranked),
        "tokens_kept": sum(map(len, expected.values())),
        "tokens_active": sum(map(sum, expected.values())),
    }


sourced = st.lists(st.tuples(answers.filter(any), st.sampled_from(["coco", "gqa", ""])), min_size=1, max_size=14)


def expected_by_source(scores, sources, share, rule):
    groups = ([row for row, own in zip(scores, sources, strict=True) if own == name] for name in set(sources))
    return {position: mask for group in groups for position, mask in expected_masks(group, share, rule).items()}


@given(sourced, percent, rules)
def test_each_source_keeps_its_share_with_a_tau_of_its_own(pairs, percent, rule):
    records, sources = map(list, zip(*pairs, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        run, scores = scored_run(folder, records, sources)
        done = visgain.select(folder, keep=percent / 100, by_source=True, settings=VIG_RULE | {"arms.vig.tokens": rule})
        assert read_masks(run) == expected_by_source(scores, sources, Fraction(percent, 100), rule)
    kept = {name: own["records_kept"] for name, own in done["sources"].items()}
    assert kept == {name: -(-percent * sources.count(name) // 100) for name in sources}


@given(sourced, st.integers(1, 60), rules, st.booleans())
def test_a_budget_keeps_the_largest_share_that_stays_within_it(pairs, budget, rule, by_source):
    records, sources = map(list, zip(*pairs, strict=True))
    options = {"budget": budget, "by_source": by_source, "settings": VIG_RULE | {"arms.vig.tokens": rule}}
    with tempfile.TemporaryDirectory() as folder, patch("visgain.selection.tokens.BATCH_RECORDS", 5):
        run, scores = scored_run(folder, records, sources)
        groups = sources if by_source else [""] * len(sources)
        shares = (Fraction(count, len(scores)) for count in range(1, len(scores) + 1))
        choices = (expected_by_source(scores, groups, share, rule) for share in shares)
        if within := [masks for masks in choices if sum(map(sum, masks.values())) <= budget]:
            assert visgain.select(folder, **options)["tokens_active"] <= budget
            assert read_masks(run) == within[-1]
        else:
            with pytest.raises(VisgainError, match="is too small: the least is"):
                visgain.select(folder, **options)


def test_the_random_rule_draws_from_each_source(tmp_path):
    scored_run(tmp_path, [[[float(index)]] for index in range(30)], ["low"] * 10 + ["high"] * 20)
    done = visgain.select(tmp_path, keep=0.5, by_source=True, arm="random")
    assert {name: own["records_kept"] for name, own in done["sources"].items()} == {"low": 5, "high": 10}


@pytest.mark.parametrize("field", ["origin", "meta.data set", "größe's"])
def test_a_named_field_comes_before_the_file_or_folder(tmp_path, field):
    def entry(value):
        return functools.reduce(lambda inner, name: {name: inner}, reversed(field.split(".")), value)

    scored_run(tmp_path, [[[1.0]]] * 5, ["coco"] * 5, [entry("a"), entry(7), entry(" a"), entry(None), {}])
    counts = {
        name: own["records_total"] for name, own in visgain.select(tmp_path, source_field=field)["sources"].items()
    }
    assert counts == {"a": 2, "7": 1, "coco": 2}
    with pytest.raises(VisgainError, match="no record has a field"):
        visgain.select(tmp_path, source_field='orign"]..*')


def test_reselecting_loads_no_model(score):
    select = f"visgain.select({str(score().root)!r}, budget=50, by_source=True)"
    script = f"import sys, visgain; {select}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_masks_from_earlier_scores_are_never_used(score):
    run = score()
    visgain.select(run.root)
    score(MIXED[::-1])
    with pytest.raises(VisgainError, match="made from earlier scores"):
        visgain.train(run.root)


def test_text_alone_has_nothing_to_rank(score):
    with pytest.raises(VisgainError, match="no record with an image"):
        visgain.select(score([MIXED[2]]).root)


def test_a_newer_or_damaged_file_is_named(tmp_path):
    newer = {name: value.replace("1", "2") for name, value in table_metadata().items()}
    pl.DataFrame({"vig": [1.0]}).write_parquet(tmp_path / "scores.parquet", metadata=newer)
    with pytest.raises(VisgainError, match="has format 2"):
        visgain.select(tmp_path)
    (tmp_path / "scores.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(VisgainError, match="is damaged"):
        visgain.select(tmp_path)


@given(st.lists(answers, min_size=1, max_size=12).filter(any), percent, gain)
def test_a_token_threshold_replaces_tau_and_leaves_the_records_alone(records, percent, threshold):
    with tempfile.TemporaryDirectory() as folder:
        run, scores = scored_run(folder, records)
        visgain.select(folder, keep=percent / 100, settings={"arms.vig.token_tau": threshold})
        masks = {position: active for position, active in read_masks(run).items() if active is not None}
    assert masks == {
        row["position"]: [stop or gain >= threshold for gain, stop in zip(row["gains"], row["stops"], strict=True)]
        for row in scores
        if row["position"] in expected_masks(scores, Fraction(percent, 100), "all")
    }


def test_a_random_mask_has_the_size_and_the_stops_of_vigs_in_each_record_and_follows_its_seed(tmp_path):
    run, scores = scored_run(tmp_path, np.random.default_rng(0).normal(size=(30, 2, 20)).astype(np.float32).tolist())
    drawn = []
    for seed in (0, 0, 1):
        visgain.select(tmp_path, settings={"arms.vig.tokens": "random", "arms.vig.seed": seed})
        drawn.append(read_masks(run))
    assert drawn[0] == drawn[1] != drawn[2]
    by_vig = expected_masks(scores, Fraction(7, 10), "vig")
    assert {key: sum(own) for key, own in drawn[0].items()} == {key: sum(own) for key, own in by_vig.items()}
    assert all(own[19] and own[39] for own in drawn[0].values())
    assert abs(np.corrcoef(*(np.ravel(list(masks.values())) for masks in (drawn[0], by_vig)))[0, 1]) < 0.2


def test_a_named_option_wins_over_a_setting(score):
    assert visgain.select(score().root, keep=0.25, settings={"arms.vig.keep": 1})["records_kept"] == 2


def test_an_interrupted_selection_leaves_the_arm_as_it_was(score, monkeypatch):
    visgain.select((run := score()).root)
    before = files_in(run.root)
    monkeypatch.setattr("visgain.selection.masks.active_flags", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        visgain.select(run.root, keep=0.25)
    assert files_in(run.root) == before


def test_scores_of_other_records_are_not_selected(score):
    run = score()
    run.records.write_bytes(score(MIXED[:2], out="other").records.read_bytes())
    with pytest.raises(VisgainError, match="belongs to other records"):
        visgain.select(run.root)
    assert run.masked_arms() == []


def test_a_mask_that_disagrees_with_its_selection_is_refused(score):
    visgain.select((run := score()).root)
    select_records(run, "vig", Arm(keep=0.25))
    with pytest.raises(VisgainError, match="was not made from"):
        visgain.report(run.root)


def test_an_arm_does_not_survive_other_source_labels(score, tmp_path):
    def label_records(labels, **fields):
        return [entry | {"origin": label, **fields} for entry, label in zip(MIXED, labels, strict=True)]

    visgain.select(score(label_records("aaaaabbbb")).root, source_field="origin")
    visgain.export(score(label_records("aaaaabbbb", note=1)).root, "llava", tmp_path / "same.json")
    with pytest.raises(VisgainError, match="other source labels"):
        visgain.export(score(label_records("ababababa")).root, "llava", tmp_path / "other.json")


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 10**30])
def test_an_unusual_number_in_another_field_does_not_hide_the_source(score, value):
    records = [entry | {"other": value, "origin": ["a NaN", 7][index % 2]} for index, entry in enumerate(MIXED)]
    assert set(visgain.select(score(records).root, source_field="origin")["sources"]) == {"a NaN", "7"}
