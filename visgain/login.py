"""The credentials of a workspace's Prefect server. Whoever can start a run can run code as the server's user."""

import os
import secrets
from pathlib import Path

from filelock import FileLock

USER_NAME = "visgain"
AUTH_VARIABLES = "PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"  # the server's, and its clients'


def load_auth_string(prefect_home: Path) -> str:
    """Return `user:password`, which is generated once and kept in a file that only this user can read."""
    path = prefect_home / "auth"
    with FileLock(prefect_home / "auth.lock"):
        if not path.exists() or not path.stat().st_size:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="ascii") as file:
                file.write(f"{USER_NAME}:{secrets.token_urlsafe(24)}")
        return path.read_text(encoding="ascii").strip()
