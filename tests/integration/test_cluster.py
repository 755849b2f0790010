"""A real Ray cluster of two nodes on loopback gives what one process gives."""

import ipaddress
import itertools
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial

import polars as pl
import psutil
import pytest

import visgain
from tests.benchmark_files import pope_file
from tests.jobs import CHUNK, run_job
from tests.samples import MIXED, assert_same_scores, files_in, many, write_json
from visgain import VisgainError
from visgain.cluster import Worker, share_out
from visgain.run import Run
from visgain.settings import ModelSettings
from visgain.tasks import Task


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        patch.setenv("VISGAIN_CACHE", str(tmp_path_factory.mktemp("the workers' cache")))
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 1, "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**small, "include_dashboard": False})
        cluster.add_second = partial(cluster.add_node, **small)
        yield cluster
        cluster.shutdown()


@pytest.fixture
def on_cluster(ray_cluster, tmp_path, monkeypatch):
    """Gives the settings, and a cache that has none of this test's earlier work."""
    if not ray_cluster.worker_nodes:
        ray_cluster.add_second()
    monkeypatch.setitem(sys.modules["visgain.scoring.score"].TASK_RECORDS, "cpu", 7)

    def settings():
        monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "other cache"))
        return {"cluster.address": ray_cluster.address}

    return settings


def at_scoring_task(number, action, monkeypatch):
    """Returns the images of each scoring task."""
    carried, numbers, seen = Task.carried, itertools.count(1), []

    def watched(task):
        if "turns" in task.rows:
            seen.append(set(task.rows["images"].explode().drop_nulls()))
            if next(numbers) == number:
                action()
        return carried(task)

    monkeypatch.setattr(Task, "carried", watched)
    return seen


def kill_a_worker():
    def is_scoring(process):
        with suppress(psutil.Error):
            return "ray::Worker" in " ".join(process.cmdline())

    next(filter(is_scoring, psutil.Process().children(recursive=True))).kill()


@pytest.mark.parametrize("lost", ["worker", "node"])
def test_scores_equal_those_of_one_process_though_one_is_lost(
    score, images, on_cluster, ray_cluster, monkeypatch, capsys, lost
):
    records = [*many(images, 130), *MIXED]
    alone = score(records, out="alone")
    lose = kill_a_worker if lost == "worker" else lambda: ray_cluster.remove_node(*ray_cluster.worker_nodes)
    tasks = at_scoring_task(9, lose, monkeypatch)
    spread = score(records, settings=on_cluster())
    assert "Starting 2 Ray workers" in capsys.readouterr().err
    assert spread.done["from_cache"] == 0
    assert_same_scores(spread, alone)
    assert files_in(spread.blurred) == files_in(alone.blurred)
    assert len(tasks) > 9
    assert sum(map(len, tasks)) == len(set().union(*tasks)) == spread.done["images"]  # no image went to two


def test_ray_workers_keep_their_preprocessing_processes_across_tasks(score, images, on_cluster):
    records = many(images, 60)
    expected = score(records, out="expected")
    assert_same_scores(score(records, settings=on_cluster() | {"score.processes": 1}), expected)


def test_a_killed_process_is_finished_by_two_workers(score, images, tmp_path, idefics3, on_cluster):
    records = many(images, 120)
    alone, data = score(records, out="alone"), write_json(tmp_path / "data.json", records)
    small = {"model.device": "cpu", "score.batch_tokens": 200}
    job = partial(visgain.score, data, images, tmp_path / "run", model=idefics3, settings=small)
    before = run_job(job, "visgain.scoring.score.result_row", tmp_path / "other cache", kill_at=50)
    done = job(settings=small | on_cluster())
    assert before - CHUNK <= done["from_cache"] + done["text_only"] < len(records)
    assert_same_scores(Run(tmp_path / "run"), alone)


def test_answers_equal_those_of_one_process(tmp_path, idefics3, on_cluster):
    evaluate = partial(visgain.eval, idefics3, "pope", pope_file(tmp_path, 33), max_new_tokens=6)
    evaluate(out=tmp_path / "alone", settings={"model.device": "cpu"})
    assert evaluate(out=tmp_path / "spread", settings=on_cluster())["generated"] == 33
    assert files_in(tmp_path / "spread") == files_in(tmp_path / "alone")


def test_a_workers_error_keeps_its_message(score, idefics3, tmp_path, on_cluster):
    (shutil.copytree(idefics3, tmp_path / "model") / "model.safetensors").unlink()
    with pytest.raises(VisgainError, match=r"^can't load the model"):
        score(model=tmp_path / "model", reference="grey", settings=on_cluster() | {"cluster.workers": 1})


def test_an_address_where_nothing_listens_is_refused(score):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(VisgainError, match=r"^can't join the Ray cluster at 127\S+: .*Connection refused"):
            score(settings={"cluster.address": f"127.0.0.1:{unused.getsockname()[1]}"})


def test_a_worker_with_another_model_gives_no_result(idefics3, llava):
    first, other = (Worker(ModelSettings(name=str(model), device="cpu")) for model in (idefics3, llava))
    with pytest.raises(VisgainError, match="do not all have the same model"):
        other.do(Task(pl.DataFrame(), []), None, 2, first.identify())


def test_a_local_cluster_listens_on_loopback_alone_and_ends_with_the_command(tmp_path, images, idefics3):
    data = write_json(tmp_path / "data.json", MIXED)
    options = ["--images", images, "--out", tmp_path / "run", "--model", idefics3, "--set", "cluster.address=local"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(tmp_path)}
    command = psutil.Popen([sys.executable, "-m", "visgain", "score", data, *options], env=own, stdout=subprocess.PIPE)
    started, addresses = set(), set()
    while command.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired, psutil.TimeoutExpired):
            for process in (command, *command.children(recursive=True)):
                started.add(process)
                addresses |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
            command.communicate(timeout=0.5)
    assert command.returncode == 0
    assert len(pl.read_parquet(tmp_path / "run" / "scores.parquet")) == len(MIXED)
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert psutil.wait_procs(started - {command}, timeout=30)[1] == []


@pytest.mark.parametrize(
    ("device", "workers", "expected"),
    [
        ("cuda", None, (10, {"num_gpus": 1, "num_cpus": 0})),
        ("cuda", 3, (3, {"num_gpus": 1, "num_cpus": 0})),
        ("cpu", None, (2, {"num_cpus": 32})),
        ("cpu", 5, (5, {"num_cpus": 16})),
    ],
)
def test_workers_get_a_gpu_each_or_share_out_the_cpus(device, workers, expected):
    nodes = [{}, {"CPU": 64.0, "GPU": 8.0}, {"CPU": 32.0, "GPU": 2.0}]
    assert share_out(nodes, device, workers) == expected
    with pytest.raises(VisgainError, match="the Ray cluster has"):
        share_out(nodes, device, 100)
