"""Many arms in one run of the pipeline, so that they share its scores and stand in one table."""

from typing import Any

from prefect import flow
from pydantic import NonNegativeInt

from flows import WORKSPACE
from flows.running import run_pipeline
from visgain.layout import PARAMS
from visgain.settings import ArmName, Seed, Share, load_settings
from visgain.variants import sweep_changes


@flow(name="visgain-sweep")
def sweep(
    keeps: list[Share] | None = None,
    arms: list[ArmName] | None = None,
    seeds: list[Seed] | None = None,
    settings: dict[str, Any] | None = None,
    retries: NonNegativeInt = 1,
) -> dict[str, str]:
    """Score once, and train every combination. What you leave empty is as in params.yaml.

    Args:
        keeps: Shares of the records to keep, such as 0.3, 0.5 and 0.7, in the arms that select.
        arms: The arms to vary, such as full, random, samples and vig. The others are compared with the first.
        seeds: Each seeds the random rule and training.
        settings: Any other setting by its dotted name, such as {"train.batch_size": 16}.
        retries: Times to try a failed stage again.
    """
    changes = settings or {}
    swept = sweep_changes(load_settings(WORKSPACE / PARAMS, changes), arms, keeps or [], seeds or [])
    return run_pipeline(changes | swept, retries)
