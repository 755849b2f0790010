"""Serve a workspace's Prefect UI, its flows and its MLflow UI, on loopback."""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
from filelock import FileLock, Timeout

from visgain.errors import VisgainError, one_line, without_secrets
from visgain.layout import PARAMS, PREFECT_HOME
from visgain.login import AUTH_VARIABLES, load_auth_string
from visgain.processes import guarded
from visgain.settings import load_settings
from visgain.tracking import MLFLOW_UI
from visgain.tracking.store import Store
from visgain.workspace import workspace_at

HOST = "127.0.0.1"
START_SECONDS = 300
UNUSED_IN_MLFLOW = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


@dataclass
class Service:
    name: str
    process: Any
    log: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            last = self.log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-3:]
            raise VisgainError(f"{self.name} has stopped. {self.log} ends:\n" + without_secrets("\n".join(last)))


def serve(folder: Path, prefect_port: int, mlflow_port: int) -> None:
    """Until Ctrl-C."""
    root = workspace_at(folder)
    load_settings(root / PARAMS)
    if not (root / "flows" / "serve.py").is_file():
        raise VisgainError(f"{root} has no flows to serve: run `visgain init --upgrade {folder}`")
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    is_served = tracking_uri.startswith(("http:", "https:"))
    check_ports({"--prefect-port": prefect_port} | ({} if is_served else {"--mlflow-port": mlflow_port}))
    prefect = f"http://{HOST}:{prefect_port}"
    mlflow = without_secrets(tracking_uri).rstrip("/") if is_served else f"http://{HOST}:{mlflow_port}"
    auth_string = load_auth_string(root / PREFECT_HOME)
    environment = prefect_environment(root, prefect_port) | dict.fromkeys(AUTH_VARIABLES, auth_string)
    environment[MLFLOW_UI] = mlflow
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, stop)
    services: list[Service] = []

    # They stop in the reverse order, so that the flows can still tell the servers what became of their runs.
    with suppress(KeyboardInterrupt), only_one(root), ExitStack() as running:

        def start(name: str, *arguments: object, **own: str) -> None:
            log = root / PREFECT_HOME / f"{name.lower()}.log"
            output = running.enter_context(log.open("w", encoding="utf-8"))
            process = running.enter_context(guarded(list(map(str, arguments)), root, environment | own, output))
            services.append(Service(name, process, log))

        print("Starting...", flush=True)
        start("Prefect", "prefect", "server", "start", "--host", HOST, "--port", prefect_port)
        runs = mlflow
        if not is_served:
            store = open_store(root)
            runs = f"{mlflow}/{store.link()}"
            server = ["mlflow", "server", "--host", HOST, "--port", mlflow_port, "--workers", 1]
            # In the environment, since other users can read a command line, and the address may hold a password.
            start("MLflow", *server, MLFLOW_BACKEND_STORE_URI=store.uri, **UNUSED_IN_MLFLOW)
        wait_for(lambda: answers(f"{prefect}/api/health"), services)
        start("Flows", "flows.serve")
        wait_for(lambda: is_served or answers(f"{mlflow}/health"), services)
        wait_for(lambda: is_polled(f"{prefect}/api/deployments/name/visgain/pipeline", auth_string), services)
        print(f"Prefect  {prefect}/deployments\nMLflow   {runs}")
        print(f"Log in to Prefect with the password {auth_string} (PREFECT_API_AUTH_STRING for its CLI)")
        print("Ctrl-C stops them.", flush=True)
        wait_for(lambda: False, services, float("inf"))


def open_store(root: Path) -> Store:
    try:
        return Store(root)
    except Exception as error:  # SQLAlchemy's, a driver's or MLflow's own
        raise VisgainError(f"MLflow can't open its store: {one_line(error)}. Check MLFLOW_TRACKING_URI") from None


def stop(*_: object) -> None:
    print("\nStopping...", flush=True)
    raise KeyboardInterrupt


def prefect_environment(root: Path, port: int) -> dict[str, str]:
    """These win over a profile that names the user's own server or Prefect Cloud."""
    home, direct = root / PREFECT_HOME, ",".join(filter(None, [os.environ.get("NO_PROXY"), os.environ.get("no_proxy")]))
    return {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"http://{HOST}:{port}/api",
        "PREFECT_API_KEY": "",
        "PREFECT_SERVER_UI_API_URL": "/api",  # so that the page also works through a tunnel to another port
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # by default it writes into its installed package
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",  # by default any web page may start runs
        **dict.fromkeys(("NO_PROXY", "no_proxy"), f"{direct},{HOST}".lstrip(",")),
    }


def check_ports(ports: dict[str, int]) -> None:
    if len(set(ports.values())) < len(ports):
        raise VisgainError("Prefect and MLflow can't share a port: choose another with --mlflow-port")
    for option, port in ports.items():
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            raise VisgainError(
                f"port {port} can't be used ({cause}): stop the program that has it, or choose another with {option}"
            ) from None


@contextmanager
def only_one(root: Path) -> Iterator[None]:
    try:
        lock = FileLock(root / PREFECT_HOME / "ui.lock").acquire(timeout=0)
    except Timeout:
        raise VisgainError(f"`visgain ui` is already running for {root}: use that one, or stop it") from None
    with lock:
        yield


def wait_for(is_ready: Callable[[], bool], services: list[Service], seconds: float = START_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not is_ready():
        for service in services:
            service.check()
        if time.monotonic() > deadline:
            raise VisgainError(f"the servers did not start in {seconds} s: see the logs in {services[0].log.parent}")
        time.sleep(0.25)


def get(url: str, auth: tuple[str, str] | None = None) -> Any:
    with suppress(requests.RequestException), requests.Session() as session:
        session.trust_env = False  # no proxy for loopback
        return session.get(url, auth=auth, timeout=5)
    return None


def answers(url: str) -> bool:
    return bool(get(url))


def is_polled(deployment: str, auth_string: str) -> bool:
    user_name, _, password = auth_string.partition(":")
    reply = get(deployment, (user_name, password))
    return bool(reply) and reply.json()["status"] == "READY" and not reply.json()["paused"]
