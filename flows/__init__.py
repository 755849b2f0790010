"""Prefect flows over the graph in dvc.yaml."""

import os
from pathlib import Path

from visgain.login import AUTH_VARIABLES, load_auth_string
from visgain.telemetry import switch_off_telemetry

WORKSPACE = Path(__file__).parent.parent

# Prefect reads these when it is imported.
switch_off_telemetry()
os.environ.setdefault("PREFECT_HOME", str(WORKSPACE / ".prefect"))
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")  # a busy laptop misses the usual 20


def protect_temporary_server() -> None:
    """With no API URL, Prefect starts a server on loopback, on the database that `visgain ui` takes its runs from."""
    from prefect import context

    if not context.get_settings_context().settings.api.url:
        os.environ.update(dict.fromkeys(AUTH_VARIABLES, load_auth_string(WORKSPACE / ".prefect")))
        context.GLOBAL_SETTINGS_CONTEXT = context.root_settings_context()  # the import has read the environment


protect_temporary_server()
