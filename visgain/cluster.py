"""Work spread over a Ray cluster. Ray places the workers, restarts those that die and gives them their task again."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from visgain.errors import VisgainError, one_line
from visgain.loops import map_ahead
from visgain.settings import ClusterSettings, ModelSettings
from visgain.storage import code_fingerprint
from visgain.tasks import Task
from visgain.workers import Start, Work, load_model

CONNECT_SECONDS = 10
RETRIES = 3  # of one task, which may itself be what kills its workers
ALL_CODE = "*.py", "data/*.py", "decoding/*.py", "evaluation/generate.py", "models/*.py", "scoring/*.py"


class Worker:
    def __init__(self, model: ModelSettings | None) -> None:
        self.model = model
        self.work: Work | None = None

    @cached_property
    def vlm(self) -> Any:
        """Not in `__init__`, where Ray would hide the error."""
        return load_model(self.model)

    @cached_property
    def identity(self) -> dict[str, str]:
        return {"visgain": code_fingerprint(*ALL_CODE), "model": self.vlm.fingerprint if self.vlm else ""}

    def identify(self) -> dict[str, str]:
        return self.identity

    def ask(self, question: Callable[[Any], Any]) -> Any:
        return question(self.vlm)

    def do(self, task: Task, start: Start, workers: int, expected: dict[str, str]) -> list[dict[str, Any]]:
        check_identity(self.identity, expected)
        self.work = self.work or start(self.vlm, workers)
        return list(self.work(task))


def check_identity(found: dict[str, str], expected: dict[str, str]) -> None:
    if differing := [name for name, value in expected.items() if found[name] != value]:
        raise VisgainError(
            f"the machines of the cluster do not all have the same {differing[0]}: give them the same versions and "
            "model files, and set model.revision and model.dtype"
        )


class Cluster:
    """For one job. Its workers start when they are first needed, so until then they hold no CPU or GPU."""

    def __init__(self, ray: Any, workers: int | None, model: ModelSettings | None) -> None:
        self.ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = model.device if model else "cpu"
        self.device = wanted if wanted != "auto" else "cuda" if any("GPU" in node for node in nodes) else "cpu"
        self.count, self.resources = share_out(nodes, self.device, workers)
        self.model = model and model.model_copy(update={"device": self.device, "name": model.absolute_name})
        self.actors: list[Any] = []
        self.seconds_starting = 0.0

    @cached_property
    def first(self) -> tuple[Any, dict[str, str]]:
        """The worker that was ready first, and what it runs."""
        print(f"Starting {self.count} Ray worker{'s' * (self.count > 1)} on {self.device}", file=sys.stderr)
        began = time.perf_counter()
        remote = self.ray.remote(max_restarts=-1, max_task_retries=RETRIES, **self.resources)(Worker)
        self.actors = [remote.remote(self.model) for _ in range(self.count)]
        asked = {actor.identify.remote(): actor for actor in self.actors}
        [ready], _ = self.ray.wait(list(asked))
        check_identity(identity := self.ray.get(ready), {"visgain": code_fingerprint(*ALL_CODE)})
        self.seconds_starting = time.perf_counter() - began
        return asked[ready], identity

    def ask(self, question: Callable[[Any], Any]) -> Any:
        return self.ray.get(self.first[0].ask.remote(question))

    def work_through(
        self, start: Start, tasks: Iterable[Task], total: int, sizes: Mapping[str, int]
    ) -> Iterator[dict[str, Any]]:
        if not total:
            return
        identity, pool = self.first[1], self.ray.util.ActorPool(self.actors)
        size = min(sizes[self.device], math.ceil(total / self.count))
        pieces = (piece for task in tasks for piece in task.cut(size))
        for piece in map_ahead(Task.carried, pieces, ahead=2):
            finished = [] if pool.has_free() else pool.get_next_unordered()
            pool.submit(lambda actor, task: actor.do.remote(task, start, self.count, identity), piece)
            yield from finished
        while pool.has_next():
            # A worker whose machine is gone, or that never got a place, can then take an idle one's.
            while idle := pool.pop_idle():
                self.ray.kill(idle)
            yield from pool.get_next_unordered()


def share_out(nodes: list[dict[str, float]], device: str, workers: int | None) -> tuple[int, dict[str, int]]:
    """The number of workers and what each reserves: a GPU, or as many of one machine's CPUs as all can have."""
    counts = [count for node in nodes if (count := int(node.get("GPU" if device == "cuda" else "CPU", 0)))]
    if not counts or (workers or 1) > sum(counts):
        kind = "GPUs" if device == "cuda" else "CPUs"
        raise VisgainError(f"the Ray cluster has {sum(counts)} {kind}, and cluster.workers needs {workers or 1}")
    if device == "cuda":
        return workers or sum(counts), {"num_gpus": 1, "num_cpus": 0}
    workers = workers or len(counts)
    cpus = max(each for each in range(1, max(counts) + 1) if sum(count // each for count in counts) >= workers)
    return workers, {"num_cpus": cpus}


def check_listening(address: str) -> None:
    """Ray would try for minutes."""
    parts = urlsplit(address if "//" in address else f"//{address}")
    if parts.port:
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()


@contextmanager
def open_cluster(settings: ClusterSettings, model: ModelSettings | None) -> Iterator[Cluster]:
    if settings.address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read on import: Ray then binds to loopback
    import ray
    from ray.exceptions import RayError, RayTaskError

    with ExitStack() as stack:
        try:
            if not ray.is_initialized():
                check_listening(str(settings.address))
                local = {"include_dashboard": False} if settings.address == "local" else {}
                stack.callback(ray.shutdown)
                ray.init(settings.address, logging_level="error", **local)
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise VisgainError(f"can't join the Ray cluster at {settings.address}: {one_line(error)}") from None
        cluster = Cluster(ray, settings.workers, model)
        stack.callback(lambda: [ray.kill(actor) for actor in cluster.actors])
        try:
            yield cluster
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            cause = one_line(error)
            raise VisgainError(f"a Ray worker keeps failing. What was finished is saved. Ray says: {cause}") from None
