"""What every DVC stage does around its own work: read the settings, write metrics, and record lineage."""

import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from visgain.data.rejections import listing_rejections
from visgain.errors import VisgainError, exit_on_error
from visgain.graph import read_stages
from visgain.layout import DATA, PARAMS, RUN, metrics_file
from visgain.settings import Settings, flatten, load_settings
from visgain.stage_outputs import record_outputs
from visgain.storage import remove_drafts, write_json
from visgain.tracking.recorder import Recorder

__all__ = ["DATA", "PARAMS", "RUN", "log_loss", "run_stage"]  # what a stage's file needs

recorder: Recorder  # a process runs one stage


def run_stage(work: Callable[[Settings, str], dict[str, Any]], artifacts: Sequence[Path] = ()) -> None:
    """`work` gets the settings and what follows the @ in the stage's name, and returns the metrics."""
    global recorder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C, chunks are saved and drafts removed
    with exit_on_error(), listing_rejections(RUN):
        if "DVC_STAGE" not in os.environ:
            raise VisgainError("stages are run by DVC: use `dvc repro STAGE`")
        name = os.environ["DVC_STAGE"].rpartition(":")[2]  # it has a path in front when DVC starts elsewhere
        settings, stages = load_settings(PARAMS), read_stages(Path())
        params = values_of(stages[name].params, settings)
        for out in map(Path, stages[name].outs):  # DVC lets only one process run a stage
            remove_drafts(out.parent, of=out.name)
        recorder = Recorder(stages, name, params)
        with record_outputs(Path(), name, stages[name].outs):
            try:
                metrics = work(settings, name.partition("@")[2])
                # DVC reads params.yaml again after a stage, and would record the new values for this output.
                if values_of(stages[name].params, load_settings(PARAMS)) != params:
                    raise VisgainError(f"the settings of {name} changed in {PARAMS} while it ran: run it again")
            except BaseException as error:
                recorder.fail("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            summary = {key: value for key, value in metrics.items() if not isinstance(value, list)}
            write_json(metrics_file(name), summary | recorder.finish(metrics, artifacts))


def log_loss(loss: float) -> None:
    recorder.log_loss(loss)


def values_of(names: list[str], settings: Settings) -> dict[str, Any]:
    values = flatten(settings.model_dump(mode="json"))
    return {key: value for key, value in values.items() if any(f"{key}.".startswith(f"{name}.") for name in names)}
