"""Saved work: what an edit costs, large tables in parts, the estimate, and listing and pruning."""

import gc
import json
import os
import time

import pytest
from typer.testing import CliRunner

import visgain
from tests.samples import MIXED, assert_same_scores, files_in, many, picture, record, write_json
from visgain import VisgainError
from visgain.cache import Entry, label_of
from visgain.cli import app
from visgain.data import references
from visgain.scoring import engine
from visgain.storage import draft_of, tree_bytes

CPU = {"model.device": "cpu"}


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_editing_one_record_in_a_hundred_costs_only_those(score, images, monkeypatch):
    records = many(images, 300)
    score(records)
    picture(7).save(images / "new.png")
    records[10], records[200] = record("10.png", "What?", "Edited."), record("new.png", "What?", "Moved.")
    batches, blurs = counted(monkeypatch, engine, "score_batch"), counted(monkeypatch, references, "blur_to_png")
    score([record("3.png", "What?", "Added in front."), *records])
    assert (sum(len(batch) for _, batch in batches), len(blurs)) == (3, 1)


def test_tables_in_many_parts_give_the_same_run(score, images, monkeypatch, tmp_path):
    records = [*many(images, 90), *MIXED, record("a.png", "<pad>", "Rejected.")] * 2
    whole = score(records, out="whole")
    monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "other [cache]"))
    for module in ("parts", "data.references"):
        monkeypatch.setattr(f"visgain.{module}.PART_ROWS", 7)
    score(records[20:50], out="some")
    parted = score(records)
    assert_same_scores(parted, whole)
    assert parted.done["from_cache"] == 2 * sum("image" in each for each in records[20:50])
    assert (files_in(parted.blurred), parted.rejected.read_bytes()) == (
        files_in(whole.blurred),
        whole.rejected.read_bytes(),
    )


@pytest.mark.parametrize("reference", ["blur", "grey"])
def test_the_estimate_scores_a_sample_saves_none_of_it_and_predicts_the_disk(
    score, images, idefics3, tmp_path, cache, monkeypatch, reference
):
    monkeypatch.setattr("visgain.scoring.estimate.STORED_IMAGES", 60)
    records = [*many(images, 600), record("absent.png", "What?", "This."), {"no": "turns"}]
    data, batches = write_json(tmp_path / "data.json", records), counted(monkeypatch, engine, "score_batch")
    guess = visgain.estimate(data, images, model=idefics3, reference=reference, settings=CPU)
    assert guess["records"] == len(records)
    assert sum(len(batch) for _, batch in batches) - 1 == guess["sampled"] < 60
    assert sum(entry["bytes"] for entry in visgain.list_cache()) == 0
    run = score(records, reference=reference)
    assert guess["bytes"]["run"] == pytest.approx(tree_bytes(run.root), rel=0.25)
    assert guess["bytes"]["features"] == pytest.approx(tree_bytes(cache / "features"), rel=0.25)
    assert sum(guess["bytes"].values()) == pytest.approx(tree_bytes(run.root) + tree_bytes(cache), rel=0.25)


def test_the_estimate_from_the_command_line_needs_no_run(tmp_path, images, idefics3):
    options = [write_json(tmp_path / "data.json", MIXED), "--images", images, "--model", idefics3, "--estimate"]
    said = CliRunner().invoke(app, ["score", *map(str, options)], catch_exceptions=False).stdout
    assert [line.split()[0] for line in said.splitlines()] == ["9", "Time:", "Disk:"]


def test_the_cache_is_listed_and_pruned_by_age(score, cache, idefics3):
    score()
    score(reference="grey")
    entries = json.loads(CliRunner().invoke(app, ["cache", "list", "--json"]).stdout)
    assert [entry["kind"] for entry in entries] == ["scores", "scores", "blurs", "features"]
    assert sum(entry["bytes"] for entry in entries) == sum(
        tree_bytes(cache / kind) for kind in ("scores", "blurs", "features")
    )
    [grey] = [entry for entry in entries if entry["about"] == f"{idefics3}, grey"]
    os.utime(label_of(cache / "scores" / grey["key"]), (time.time() - 31 * 86400,) * 2)
    assert "31.0 days ago" in CliRunner().invoke(app, ["cache", "prune", "--dry-run"]).stdout
    (draft := draft_of(cache / "blurs" / entries[2]["key"] / "chunk.parquet")).touch()
    assert [entry["key"] for entry in visgain.prune_cache()] == [grey["key"]]
    assert not draft.exists()
    assert (score().done["from_cache"], score(reference="grey").done["from_cache"]) == (8, 0)


def test_scoring_releases_its_cache_entries_without_garbage_collection(score):
    gc.disable()
    try:
        score()
        assert [entry["kind"] for entry in visgain.list_cache() if entry["in_use"]] == []
    finally:
        gc.enable()


def test_pruning_spares_what_is_in_use_was_paid_for_or_is_not_ours(cache):
    for kind in ("judge", "answers"):
        Entry(kind, "a" * 32).release()
    (mine := cache / "scores" / "my notes").mkdir(parents=True)
    with Entry("scores", "b" * 32) as held:
        assert [entry["kind"] for entry in visgain.prune_cache(0)] == ["answers"]
        assert [(entry["kind"], entry["in_use"]) for entry in visgain.list_cache()] == [
            ("scores", True),
            ("judge", False),
        ]
    assert [entry["kind"] for entry in visgain.prune_cache(0, ["judge", "scores"])] == ["judge", "scores"]
    assert (mine.exists(), held.folder.exists()) == (True, False)


@pytest.mark.parametrize("arguments", [(-1,), (float("nan"),), (0, "score"), (0, "..")])
def test_a_slip_prunes_nothing(arguments):
    Entry("scores", "a" * 32).release()
    with pytest.raises(VisgainError):
        visgain.prune_cache(*arguments)
    assert len(visgain.list_cache()) == 1
