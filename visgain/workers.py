"""Where a model's work is done: in this process, or on the workers of a Ray cluster. The results are the same."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from visgain.errors import VisgainError
from visgain.settings import ClusterSettings, ModelSettings
from visgain.tasks import Task

if TYPE_CHECKING:
    from visgain.cluster import Cluster
    from visgain.models.vlm import Vlm

type Host = Vlm | Cluster | None  # None is this process, for work that needs no model
Work = Callable[[Task], Iterable[dict[str, Any]]]
Start = Callable[[Any, int], Work]  # called once on each worker, with its model and the number of workers


@contextmanager
def open_host(cluster: ClusterSettings, model: ModelSettings | None) -> Iterator[Host]:
    if cluster.address is None:
        yield load_model(model)
        return
    if not find_spec("ray"):
        raise VisgainError('cluster.address needs Ray: install visgain with the extra, as in pip install ".[ray]"')
    from visgain.cluster import open_cluster

    with open_cluster(cluster, model) as opened:
        yield opened


def load_model(model: ModelSettings | None) -> Vlm | None:
    if model is None:
        return None
    from visgain.models.loading import load_vlm

    return load_vlm(model)


def ask[Answer](host: Any, question: Callable[[Any], Answer]) -> Answer:
    """What `question` gives for the model, wherever that is."""
    return host.ask(question) if is_cluster(host) else question(host)


def work_through(
    host: Any, start: Start, tasks: Iterable[Task], total: int, sizes: Mapping[str, int]
) -> Iterator[dict[str, Any]]:
    """The results, in no set order. On a cluster, a worker takes `sizes` rows at a time, by its kind of device."""
    if is_cluster(host):
        return host.work_through(start, tasks, total, sizes)
    work = start(host, 1)
    return (row for task in tasks for row in work(task))


def worker_count(host: Any) -> int:
    return host.count if is_cluster(host) else 1


def seconds_starting(host: Any) -> float:
    """A cluster's workers load the model when it is first needed, and a rate leaves that time out."""
    return host.seconds_starting if is_cluster(host) else 0


def is_cluster(host: Host) -> bool:
    return hasattr(host, "work_through")  # the class can't be imported without Ray
