from pathlib import Path

from visgain.errors import exit_on_error
from visgain.layout import PARAMS
from visgain.settings import load_settings
from visgain.watch import watch
from visgain.workspace import link_library

# Without run_stage, whose imports would take longer than the work. This runs every time, and is not tracked.
with exit_on_error():
    link_library(Path())
    watch(load_settings(PARAMS))
