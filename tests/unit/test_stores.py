"""Runs on an fsspec store. Each cache stands for another machine."""

import fsspec
import pytest
from typer.testing import CliRunner

import visgain
from tests.samples import MIXED, files_in, write_json
from visgain import VisgainError
from visgain.cli import app
from visgain.stores import UPLOADS, Mirror

CPU = {"model.device": "cpu"}


@pytest.fixture(params=["memory", "file"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path}/store/run [1]"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / name))


@pytest.fixture
def score_into(tmp_path, images, idefics3):
    def scored(out, records=MIXED):
        return visgain.score(write_json(tmp_path / "data.json", records), images, out, model=idefics3, settings=CPU)

    return scored


def stored(url):
    store, base = fsspec.url_to_fs(url)
    return {name.removeprefix(f"{base}/"): store.cat_file(name) for name in store.find(base) if "/." not in name}


def test_each_step_may_run_on_another_machine(url, machine, score_into, tmp_path):
    for run in (tmp_path / "local", url):
        machine("first")
        score_into(run)
        machine("second")
        assert "6 kept of 8" in CliRunner().invoke(app, ["select", str(run), "--keep", "0.7"]).stdout
        machine("third")
        assert str(visgain.train(run, settings=CPU)["path"]) == f"{run}/models/vig"
        machine("first")
        assert str(visgain.report(run)) == f"{run}/report.html"
    assert stored(url) == {name: data for name, data in files_in(tmp_path / "local").items() if name[0] != "."}
    assert list((tmp_path / "second").rglob("*.tar")) == []  # selecting fetches no image


def test_a_copy_follows_the_store(url, machine, score_into, tmp_path):
    machine("first")
    score_into(url)
    visgain.select(url)
    machine("second")
    score_into(url, MIXED[:4])
    machine("first")
    with pytest.raises(VisgainError, match="made from earlier scores"):
        visgain.export(url, "llava", tmp_path / "kept.json")
    visgain.select(url, keep=1)
    assert visgain.export(url, "llava", tmp_path / "kept.json")["records"] == 4


@pytest.fixture
def cut_off(url, machine, score_into, monkeypatch):
    """The first machine has scored four records over nine, and sent only a part of that."""
    machine("first")
    score_into(url)
    before = stored(url)
    kind = type(fsspec.url_to_fs(url)[0])
    put_file = kind.put_file

    def failing(self, source, target):
        if source.endswith("records.parquet"):
            raise ConnectionError("no route")
        put_file(self, source, target)

    with monkeypatch.context() as patch, pytest.raises(VisgainError, match=r"no route.*the next command sends it"):
        patch.setattr(kind, "put_file", failing)
        score_into(url, MIXED[:4])
    assert stored(url) == before


def test_what_could_not_be_sent_is_kept_and_sent_by_the_next_command(url, cut_off, machine):
    visgain.prune_cache(0)
    assert visgain.select(url, keep=1)["records_total"] == 3
    machine("second")
    assert visgain.train(url, settings=CPU)["records"] == 4


def test_it_is_not_sent_over_newer_results(url, cut_off, machine, score_into):
    machine("second")
    score_into(url, MIXED[:2])
    newer = stored(url)
    machine("first")
    with pytest.raises(VisgainError, match="never reached"):
        visgain.select(url)
    assert stored(url) == newer


def test_any_machine_finishes_a_switch_that_was_cut_short(url, machine, score_into, monkeypatch):
    machine("first")
    score_into(url)
    move_into_run = Mirror.move_into_run

    def fail_on_scores(self, upload_name, name):
        if name == "scores.parquet":
            raise ConnectionError("no route")
        move_into_run(self, upload_name, name)

    with monkeypatch.context() as patch, pytest.raises(VisgainError, match="no route"):
        patch.setattr(Mirror, "move_into_run", fail_on_scores)
        score_into(url, MIXED[:4])
    machine("second")
    assert visgain.select(url, keep=1)["records_total"] == 3
    store, base = fsspec.url_to_fs(url)
    assert store.find(f"{base}/{UPLOADS}") == []


def test_the_shards_that_a_new_run_lacks_are_removed(url, score_into, monkeypatch):
    monkeypatch.setattr("visgain.data.shards.SHARD_BYTES", 1)
    for records, shard_count in ((MIXED, 6), (MIXED[:1], 2)):
        score_into(url, records)
        assert sum(name.endswith(".tar") for name in stored(url)) == shard_count


def test_a_model_on_a_store_is_replaced_whole_and_only_on_request(url, machine, score_into):
    score_into(url)
    visgain.train(url, settings=CPU)
    before = stored(url)
    machine("second")
    with pytest.raises(VisgainError, match=r"://.*models/vig already holds"):
        visgain.train(url, method="lora", settings=CPU)
    assert stored(url) == before
    visgain.train(url, method="lora", overwrite=True, settings=CPU)
    assert stored(url).keys() == before.keys()
    assert stored(url)["models/vig/model.safetensors"] != before["models/vig/model.safetensors"]


def test_files_that_are_not_ours_are_left_alone(url, score_into):
    with fsspec.open(f"{url}/blurred/mine.png", "wb", expand=False) as file:
        file.write(b"mine")
    with pytest.raises(VisgainError, match=r"://.*blurred/mine.png would be replaced"):
        score_into(url)
    assert stored(url) == {"blurred/mine.png": b"mine"}


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("nowhere://bucket/run", "can't use nowhere://bucket/run"),
        ("memory://me:hunter2@bucket/run", "no password"),
        ("memory://bucket/run?signature=hunter2", "no password"),
        ("memory://bucket/absent", "does not exist"),
    ],
)
def test_a_bad_address_is_named(address, message):
    with pytest.raises(VisgainError, match=message) as raised:
        visgain.select(address)
    assert "hunter2" not in str(raised.value)


def test_an_export_to_a_store_is_refused(score):
    with pytest.raises(VisgainError, match="must be a local path"):
        visgain.export(score().root, "hf", "s3://bucket/exported")
