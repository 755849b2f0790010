"""visgain replaces only what it wrote, and writes each output whole."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import visgain
from tests.benchmark_files import pope_file
from tests.samples import MIXED, files_in, parquet, record, write_json
from visgain import VisgainError
from visgain.outputs import write_output
from visgain.storage import draft_of

CPU = {"model.device": "cpu"}
NOT_OURS = "not a file as visgain wrote it"


def write_user_file(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "name",
    ["ingest/records.parquet", "blurred/00000.tar", "scores.parquet", "rejected.parquet", "rejected.failed.parquet"],
)
@pytest.mark.parametrize("records", [MIXED, [record("absent.png", "?", "!")]], ids=["valid", "failing"])
def test_score_replaces_no_user_file(score, tmp_path, name, records):
    write_user_file(tmp_path / "mine" / name, parquet(MIXED[:1]))
    with pytest.raises(VisgainError, match=f"{name} would be replaced"):
        score(records, out="mine")
    assert files_in(tmp_path / "mine") == {name: parquet(MIXED[:1])}


def test_a_file_that_was_added_to_a_run_is_not_deleted(score):
    note = write_user_file(score().images / "note.txt")
    with pytest.raises(VisgainError, match=NOT_OURS):
        score()
    note.rename(note.with_name(".DS_Store"))
    assert score().done["from_cache"] == 8


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("results.md", visgain.report),
        ("report.html", visgain.report),
        ("masks/vig.parquet", visgain.select),
        ("selections/vig.parquet", visgain.select),
        ("models/vig/config.json", lambda run: visgain.train(run, overwrite=True, settings=CPU)),
    ],
)
def test_no_operation_on_a_run_replaces_a_user_file(score, name, operation):
    path = write_user_file((run := score()).root / name)
    with pytest.raises(VisgainError, match=NOT_OURS):
        operation(run.root)
    assert path.read_bytes() == b"mine"


def test_a_report_replaces_its_own_results_until_they_are_edited(score):
    visgain.report((run := score()).root)
    visgain.select(run.root, keep=0.7)
    visgain.report(run.root)
    assert "6 of 8" in run.results.read_text()
    run.results.write_text(run.results.read_text() + "My conclusion.")
    with pytest.raises(VisgainError, match=NOT_OURS):
        visgain.report(run.root)


@pytest.mark.parametrize("name", ["pope.jsonl", "pope.result.json", "pope.judge.jsonl", "pope.generation.json"])
def test_eval_refuses_a_user_file_before_it_loads_the_model(tmp_path, name):
    write_user_file(tmp_path / "out" / name, b"{}")
    with pytest.raises(VisgainError, match=f"{name} would be replaced"):
        visgain.eval("./absent", "pope", pope_file(tmp_path, 2), out=tmp_path / "out")


def test_a_model_is_replaced_only_by_an_identical_training_or_on_request(score, tmp_path):
    run = score()
    model = visgain.train(run.root, settings=CPU)["path"]
    before = files_in(model)
    visgain.train(run.root, settings=CPU)
    for options in ({"method": "lora"}, {"model": model}):
        with pytest.raises(VisgainError, match="--overwrite"):
            visgain.train(run.root, settings=CPU, **options)
    assert visgain.train(run.root, model=model, out=tmp_path / "next", settings=CPU)["path"] == tmp_path / "next"
    assert files_in(model) == before != files_in(tmp_path / "next")
    visgain.train(run.root, model=model, overwrite=True, settings=CPU)
    assert files_in(model)["model.safetensors"] == files_in(tmp_path / "next")["model.safetensors"]
    write_user_file(model / "README.md")
    with pytest.raises(VisgainError, match=r"README\.md would be replaced"):
        visgain.train(run.root, overwrite=True, settings=CPU)


def test_training_replaces_no_output_of_another_kind(score, tmp_path):
    run = score()
    model = visgain.train(run.root, settings=CPU)["path"]
    visgain.train(run.root, out=model / "next", settings=CPU)
    before = files_in(run.root)
    for out in (run.ingest, model.parent, model):
        with pytest.raises(VisgainError, match=r"already exists|would be replaced"):
            visgain.train(run.root, out=out, overwrite=True, settings=CPU)
    assert files_in(run.root) == before


def test_pruning_leaves_a_directory_that_only_looks_like_an_entry(score, cache):
    score()
    path = write_user_file(cache / "scores" / ("a" * 32) / "metrics.csv")
    assert {entry["kind"] for entry in visgain.prune_cache(0)} >= {"scores"}
    assert list(cache.glob("scores/*/*")) == [path]


@pytest.mark.parametrize("to", ["llava", "hf"])
def test_a_second_export_to_one_target_is_refused(score, tmp_path, to):
    run, out = score(), tmp_path / "exports" / "out"
    with write_output(out, is_directory=to != "llava") as draft, ThreadPoolExecutor() as pool:
        with pytest.raises(VisgainError, match="another visgain is writing"):
            pool.submit(visgain.export, run.root, to, out).result()
        draft.write_text("first")
    assert files_in(out.parent) == {"out": b"first"}


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_goes_through_a_symlink(score, tmp_path, exists):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "disk")
    if exists:
        target.mkdir()
    visgain.export(score().root, "hf", link)
    assert link.is_symlink()
    assert (target / "visgain.json").is_file()


def test_an_empty_directory_is_filled_and_never_renamed(score, tmp_path, monkeypatch):
    """As a mount point needs."""
    run = score()
    (out := tmp_path / "out").mkdir()
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    with pytest.raises(VisgainError, match="name a new file"):
        visgain.export(run.root, "llava", ".")
    visgain.export(run.root, "hf", ".")
    assert out.stat().st_ino == inode
    assert sorted(map(str, Path().iterdir())) == ["README.md", "collator.py", "data", "processor", "visgain.json"]
    with pytest.raises(VisgainError, match="already exists"):
        visgain.export(run.root, "hf", ".")


@pytest.mark.parametrize("draft_name", ["out [1]", "out [1]/output"])
def test_the_temporary_files_of_a_killed_export_are_removed(score, tmp_path, draft_name):
    write_user_file(draft_of(tmp_path / "exports" / draft_name) / "part.parquet")
    visgain.export(score().root, "hf", tmp_path / "exports" / "out [1]")
    assert list((tmp_path / "exports").rglob(".*")) == []


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(VisgainError, match="already exists"), write_output(tmp_path / "a", False) as draft:
        draft.write_text("new")
        write_json(tmp_path / "a", 1)
    assert files_in(tmp_path) == {"a": b"1"}
