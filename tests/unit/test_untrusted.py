"""Someone else's data or run executes no code, reads no other file and leaks no secret."""

import json
import shutil
import stat
from contextlib import nullcontext
from pathlib import Path

import polars as pl
import pytest

import visgain
from tests.samples import MIXED, files_in, picture, record, rows, write_json
from visgain import VisgainError
from visgain.errors import exit_on_error
from visgain.login import load_auth_string
from visgain.reporting.grades import result_text
from visgain.tables import read_facts, write_table
from visgain.tracking.store import as_texts
from visgain.variants import Variant


@pytest.mark.parametrize("section", ["model", "train"])
def test_a_runs_metadata_grants_no_trust(score, idefics3, tmp_path, section):
    model, marker = shutil.copytree(idefics3, tmp_path / "model"), tmp_path / "executed"
    (model / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    write_json(model / "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    run = score()
    facts = read_facts(run.scores)
    facts["settings"]["model"]["trust_remote_code"] = True
    facts["settings"].setdefault(section, {})["name" if section == "model" else "model"] = str(model)
    write_table(pl.read_parquet(run.scores, glob=False), run.scores, **facts)
    for operation in (lambda: visgain.export(run.root, "hf", tmp_path / "out"), lambda: visgain.train(run.root)):
        with pytest.raises(VisgainError, match="runs code of its own") if section == "model" else nullcontext():
            operation()
    assert not marker.exists()


@pytest.mark.parametrize("changes", [{"model.trust_remote_code": True}, {"model": {"trust_remote_code": "yes"}}])
def test_a_flow_parameter_grants_no_trust(tmp_path, changes):
    (tmp_path / "params.yaml").write_text("{}")
    with pytest.raises(VisgainError, match=r"only params\.yaml itself"):
        Variant(tmp_path, changes)
    (tmp_path / "params.yaml").write_text("model: {trust_remote_code: true}")
    assert Variant(tmp_path, {"train.epochs": 2}).settings.model.trust_remote_code


def test_the_prefect_password_is_private_stable_and_unique(tmp_path):
    first = load_auth_string(tmp_path / "first")
    assert first == load_auth_string(tmp_path / "first") != load_auth_string(tmp_path / "second")
    assert stat.S_IMODE((tmp_path / "first" / "auth").stat().st_mode) == 0o600


@pytest.fixture
def private_image(tmp_path_factory):
    picture(9).save(path := tmp_path_factory.mktemp("private") / "scan.png")
    return path


@pytest.mark.parametrize(
    "template",
    [
        "{path}",
        "file://{path}",
        "../../{parent}/scan.png",
        "..\\..\\{parent}\\scan.png",
        "link/../../{parent}/scan.png",
    ],
)
def test_an_image_outside_the_data_needs_a_further_root(ingested, images, private_image, tmp_path_factory, template):
    (images / "link").symlink_to(tmp_path_factory.mktemp("linked") / "inner")
    (images / "link").resolve().mkdir()
    records = [record(template.format(path=private_image, parent=private_image.parent.name), "?", "!")]
    [row] = rows(ingested(records).unreadable)
    assert row["reason"].startswith("image outside the data")
    assert "ingest.image_roots" in row["reason"]
    assert ingested(records, image_roots=[private_image.parent]).done["images"] == 1


def test_symlinks_and_paths_within_the_data_work(ingested, images, private_image, tmp_path):
    (images / "file.png").symlink_to(private_image)
    (images / "directory").symlink_to(private_image.parent)
    picture(8).save(tmp_path / "beside.png")
    names = ["file.png", "directory/scan.png", str(images / "directory/scan.png"), "../beside.png", "../images/a.png"]
    assert ingested([record(name, "?", "!") for name in names]).done["rejected"] == 0


def test_a_benchmark_reads_no_image_outside_its_data(tmp_path, private_image, idefics3):
    data = write_json(tmp_path / "q.json", [{"image": str(private_image), "text": "A cup?", "label": "no"}])
    with pytest.raises(VisgainError, match="missing image"):
        visgain.eval(idefics3, "pope", data, out=tmp_path / "out")


@pytest.mark.parametrize(
    "url", ["s3://key:hun/ter2@bucket/a.png", "gs://bucket/a.png?token=hunter2", "https://me:hun/ter2@host/a.png"]
)
def test_credentials_in_a_url_are_stored_and_shown_nowhere(score, tmp_path, url):
    run = score([*MIXED, record(url, "?", "!")], max_rejected=1)
    visgain.report(run.root)
    assert "a.png" in rows(run.rejected)[0]["reason"]
    assert "ter2" not in json.dumps(rows(run.rejected))
    assert [name for name, content in files_in(run.root).items() if b"ter2" in content] == []
    assert "ter2" not in json.dumps(as_texts({"ingest": {"data": [url, Path(url)]}}))
    with pytest.raises(VisgainError, match="must be a local path") as raised:
        visgain.init(tmp_path / "workspace", settings={"ingest.data": url})
    assert "ter2" not in str(raised.value)


def test_control_characters_in_names_do_not_reach_the_terminal(score, tmp_path):
    name = "\x1b]0;title\x07\x9b2J"
    with pytest.raises(SystemExit) as raised, exit_on_error():
        score([record(f"{name}.png", "?", "!")])
    data = write_json(tmp_path / "q.json", [{"text": "A cup?", "label": "no", "category": name}])
    answers = write_json(tmp_path / "a.json", [{"question_id": 1, "text": "No"}])
    for text in (str(raised.value), result_text(visgain.grade("pope", data, answers))):
        assert "title" in text
        assert text.replace("\n", "").isprintable()
