"""Too little memory or disk, damaged files and other processes: none of them changes a result."""

import errno
import json
import shutil

import polars as pl
import pytest
import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import load_file

import visgain
from tests.benchmark_files import pope_file
from tests.samples import DAMAGES, MIXED, assert_same_scores, files_in, many
from tests.tiny import ONE_TILE
from visgain import VisgainError
from visgain.chunks import Chunks
from visgain.errors import exit_on_error
from visgain.locks import using_scores
from visgain.models.loading import load_vlm
from visgain.models.masked_attention import MaskedAttention
from visgain.run import Run
from visgain.scoring.score import score_run
from visgain.settings import parse_settings
from visgain.tables import read_facts

CPU = {"model.device": "cpu"}


@pytest.fixture
def little_memory(monkeypatch, tmp_path):
    """After the first `spared` layers, the allocator really fails for a row of more than `most` tokens."""

    def limit(most, spared=0, backward=False):
        attend, calls = MaskedAttention.__call__, iter(range(spared))

        def fail(*_):
            torch.empty(1 << 55)

        def limited(self, *arguments, **options):
            output = attend(self, *arguments, **options)
            if next(calls, None) is None and len(output) > most:
                output.register_hook(fail) if backward else fail()
            return output

        for kind in ("scores", "answers"):
            shutil.rmtree(tmp_path / "cache" / kind, ignore_errors=True)
        monkeypatch.setattr(MaskedAttention, "__call__", limited)

    return limit


def test_scoring_goes_on_with_smaller_batches(score, images, little_memory, capsys):
    records = many(images, 120)
    expected = score(records, out="expected")
    little_memory(400, spared=2)
    assert_same_scores(score(records), expected)
    assert "goes on with score.batch_tokens 512" in capsys.readouterr().err


def test_training_takes_a_step_again_in_smaller_passes(score, images, little_memory, capsys):
    run, settings = score(many(images, 48)), {**CPU, "train.batch_size": 16, "train.micro_batch_size": 8}
    expected = visgain.train(run.root, settings=settings)
    weights = load_file(expected["path"] / "model.safetensors")
    little_memory(130, spared=6, backward=True)  # in the second step, with some of its gradients already added
    assert visgain.train(run.root, settings=settings)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    torch.testing.assert_close(load_file(expected["path"] / "model.safetensors"), weights, atol=1e-5, rtol=0)
    assert "goes on with train.micro_batch_size 4" in capsys.readouterr().err


def test_generation_goes_on_with_smaller_batches(tmp_path, idefics3, little_memory, capsys):
    data, settings = pope_file(tmp_path, 70), CPU | {"model.image_options": ONE_TILE}
    visgain.eval(idefics3, "pope", data, out=tmp_path / "expected", max_new_tokens=4, settings=settings)
    little_memory(60, spared=4)
    assert (
        visgain.eval(idefics3, "pope", data, out=tmp_path / "out", max_new_tokens=4, settings=settings)["generated"]
        == 70
    )
    assert files_in(tmp_path / "out") == files_in(tmp_path / "expected")
    assert "goes on with generate.batch_size 16" in capsys.readouterr().err


def test_a_record_that_never_fits_is_an_error(score, little_memory):
    score()
    little_memory(1)
    with pytest.raises(VisgainError, match="out of memory with a single record"):
        score()


@pytest.mark.parametrize("damage", [lambda data: data[:700], lambda data: data[:600] + b"?" + data[601:], None])
@pytest.mark.parametrize("folder", ["images", "blurred"])
def test_a_damaged_shard_is_named(score, cache, folder, damage):
    run = score()
    settings = parse_settings(read_facts(run.scores)["settings"])
    [shard], before = getattr(run, folder).glob("*.tar"), run.scores.read_bytes()
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    shutil.rmtree(cache)
    with pytest.raises(VisgainError, match=r"00000\.tar is cut short or damaged"):
        score_run(run, settings, load_vlm(settings.model))
    assert run.scores.read_bytes() == before


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_features_are_not_trained_on(score, cache, damage):
    run = score()
    expected = visgain.train(run.root, settings=CPU)
    for path in cache.rglob("*.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
    assert visgain.train(run.root, settings=CPU) == expected | {"images_encoded": 3}


def test_a_chunk_that_vanishes_gives_no_shorter_result(score, cache, monkeypatch, tmp_path):
    score(MIXED[:3], out="earlier")
    [chunk], save = cache.glob("scores/*/*.parquet"), Chunks.save
    monkeypatch.setattr(Chunks, "save", lambda self, rows: (save(self, rows), chunk.unlink()))
    with pytest.raises(VisgainError, match="was removed from the cache during this run"):
        score(out="run", reference="blur", records=[*MIXED[:3], MIXED[8]])
    assert not Run(tmp_path / "run").scores.exists()


def test_a_full_disk_is_named_and_the_finished_chunks_stay(score, images, monkeypatch):
    records, write, writes = many(images, 40), Chunks.write, iter(range(2))

    def filling(self, rows):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, rows)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="The disk is full"), exit_on_error():
        patch.setattr(Chunks, "write", filling)
        patch.setattr("visgain.chunks.CHUNK_ROWS", 8)
        score(records, reference="grey")
    done = score(records, reference="grey").done
    assert 16 - done["text_only"] <= done["from_cache"] <= 16


def test_a_full_disk_is_named_in_saving_a_checkpoint(score, monkeypatch, tmp_path):
    from torch.distributed.checkpoint.filesystem import FileSystem

    (tmp_path / "full").symlink_to("/dev/full")
    create = FileSystem.create_stream
    monkeypatch.setattr(FileSystem, "create_stream", lambda self, path, mode: create(self, tmp_path / "full", mode))
    with pytest.raises(SystemExit, match=r"(?s)can't save a checkpoint.*The disk is full"), exit_on_error():
        visgain.train(score().root, settings={**CPU, "train.batch_size": 4, "train.checkpoint_minutes": 0})


def test_two_runs_on_one_folder_are_refused_where_one_would_spoil_the_other(score, tmp_path):
    visgain.select((run := score()).root, keep=0.7)
    with FileLock(run.lock()):
        for operation in (visgain.select, visgain.train, visgain.report):
            with pytest.raises(VisgainError, match="another visgain is scoring into"):
                operation(run.root)
    with using_scores(run, "train-vig"):
        with pytest.raises(VisgainError, match="another visgain is running train-vig"):
            visgain.train(run.root, settings=CPU)
        with pytest.raises(VisgainError, match="another visgain is using"):
            score()
        assert visgain.train(run.root, arm="full", settings=CPU)["records"] == len(MIXED)
        assert visgain.export(run.root, "llava", tmp_path / "kept.json")["records"] == 7


def test_stored_files_carry_their_format(score, cache):
    run = score()
    visgain.train(run.root, settings=CPU)
    tables = [*run.root.rglob("*.parquet"), *cache.rglob("*.parquet")]
    assert [read_facts(path)["format"] for path in tables] == [1] * 11
    assert {safe_open(path, "pt").metadata()["visgain_format"] for path in cache.rglob("*.safetensors")} == {"1"}
    assert json.loads(run.training_log("vig").read_text())["format"] == 1
    pl.read_parquet(run.scores, glob=False).write_parquet(run.scores, metadata={"visgain": '{"format": 2}'})
    with pytest.raises(VisgainError, match="has format 2"):
        visgain.select(run.root)
