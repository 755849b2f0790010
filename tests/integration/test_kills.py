"""After `kill -9` at a random moment, the same call gives the uninterrupted result, and repeats little."""

import random
from functools import partial

import pytest

import visgain
from tests.benchmark_files import pope_file
from tests.jobs import CHUNK, run_job
from tests.samples import MIXED, assert_same_scores, files_in, many, picture, record, rows, write_json
from visgain.data.ingest import ingest
from visgain.run import Run
from visgain.settings import IngestSettings

TRIALS = 5  # of each of the four jobs
CPU = {"model.device": "cpu"}
STORED, SCORED = "visgain.data.examine.Examination.accepted", "visgain.scoring.score.result_row"


def trials(tmp_path, job_in, unit, most_repeated, longest_delay):
    """Gives the folder of an uninterrupted job with that of each job that was killed and run again."""
    whole, rng = tmp_path / "whole", random.Random(unit)
    total = run_job(job_in(whole), unit, whole / "cache")
    assert total > 4 * most_repeated
    interrupted = 0
    for trial in range(TRIALS):
        folder = tmp_path / f"trial {trial}"
        job = job_in(folder)
        # One moment in each fifth of the job, and the last while it writes its results.
        moment = (
            total if trial == TRIALS - 1 else rng.randint(trial * total // TRIALS + 1, (trial + 1) * total // TRIALS)
        )
        before = run_job(job, unit, folder / "cache", moment, rng.uniform(0, longest_delay))
        after = run_job(job, unit, folder / "cache")
        interrupted += before < total
        if before < total:
            assert total <= before + after <= total + most_repeated
        assert list(folder.glob("run/**/*.tmp")) == list(folder.glob("run/*.partial")) == []
        yield whole, folder
    assert interrupted


def test_ingest(tmp_path, images):
    records = many(images, 400, per_image=1)
    records[30::50] = [record("absent.png", "What?", "This.")] * 8
    settings = IngestSettings(data=write_json(tmp_path / "data.json", records), images=images)
    for whole, folder in trials(tmp_path, lambda at: partial(ingest, Run(at / "run"), settings), STORED, CHUNK, 0.01):
        assert files_in(folder / "run") == files_in(whole / "run")


def test_score(tmp_path, images, idefics3):
    data = write_json(tmp_path / "data.json", many(images, 120))
    options = {"model": idefics3, "settings": {**CPU, "score.batch_tokens": 200}}
    for whole, folder in trials(
        tmp_path, lambda at: partial(visgain.score, data, images, at / "run", **options), SCORED, CHUNK, 0.02
    ):
        assert_same_scores(Run(folder / "run"), Run(whole / "run"))
        assert files_in(folder / "run" / "ingest") == files_in(whole / "run" / "ingest")


def test_train(tmp_path, score):
    def job_in(folder):
        settings = {**CPU, "train.batch_size": 2, "train.epochs": 3, "train.checkpoint_minutes": 0}
        return partial(visgain.train, score(out=folder / "run").root, settings=settings)

    for whole, folder in trials(tmp_path, job_in, "visgain.training.steps.Tuner.update", 1, 0.15):
        assert files_in(folder / "run" / "models") == files_in(whole / "run" / "models")


def test_generate(tmp_path, idefics3):
    data = pope_file(tmp_path, 80)
    options = {"max_new_tokens": 6, "settings": {**CPU, "generate.batch_size": 4}}
    unit = "visgain.evaluation.generate.answer_all"
    for whole, folder in trials(
        tmp_path, lambda at: partial(visgain.eval, idefics3, "pope", data, out=at / "run", **options), unit, CHUNK, 0.02
    ):
        assert files_in(folder / "run") == files_in(whole / "run")


def test_a_kill_while_scoring_does_not_repeat_the_ingest(tmp_path, images, idefics3):
    data = write_json(tmp_path / "data.json", many(images, 120))
    job = partial(visgain.score, data, images, tmp_path / "run", model=idefics3, settings=CPU)
    run_job(job, SCORED, tmp_path / "cache", kill_at=1)
    assert run_job(job, "visgain.data.examine.Examination.examine", tmp_path / "cache") == 16  # the first look


@pytest.mark.parametrize("change", ["text", "pixels", "found", "shard"])
def test_an_ingest_does_not_go_on_from_what_has_changed(tmp_path, images, change):
    records = [record("late.png", "What?", "This."), *MIXED, *many(images, 300, per_image=1)]
    settings = IngestSettings(data=write_json(tmp_path / "data.json", records), images=images)
    run, fresh = Run(tmp_path / "run"), Run(tmp_path / "fresh")
    run_job(partial(ingest, run, settings), STORED, tmp_path / "cache", kill_at=40)
    assert len(list(Run(run.partial).journal.glob("*.json"))) > 2
    {
        "text": lambda: write_json(settings.data, [MIXED[3], *records[1:]]),
        "pixels": lambda: picture(99).save(images / "20.png"),
        "found": lambda: picture(99).save(images / "late.png"),
        "shard": lambda: (Run(run.partial).images / "00000.tar").write_bytes(b""),
    }[change]()
    for each in (run, fresh):
        run_job(partial(ingest, each, settings), STORED, tmp_path / "cache")
    assert files_in(run.root) == files_in(fresh.root)
    assert len(rows(run.unreadable)) == (change in ("pixels", "shard"))
