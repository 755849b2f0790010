"""A quicker start and end for visgain's own processes. A program that imports the library is left as it is."""

import atexit
import gc
import os
import sys

FULL_COLLECTIONS_APART = 1000  # Python's own 10 would walk all that torch and MLflow import, many times over


def collect_garbage_less() -> None:
    young, older, _ = gc.get_threshold()
    gc.set_threshold(young, older, FULL_COLLECTIONS_APART)
    atexit.register(leave_memory_to_the_system)


def leave_memory_to_the_system() -> None:
    gc.freeze()  # or the end would walk it all again, which takes a second
    # Triton's C code would then list what is left as leaks. Python's own messages still reach the user.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace", closefd=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
