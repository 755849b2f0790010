"""The methods that the paper compares with, each on the same arms, in one table."""

from typing import Any

from prefect import flow
from pydantic import NonNegativeInt

from flows import WORKSPACE
from flows.running import run_pipeline
from visgain.errors import exit_on_error
from visgain.layout import PARAMS
from visgain.settings import ArmName, Rival, load_settings
from visgain.variants import method_changes


@flow(name="visgain-methods")
def methods(
    rivals: list[Rival] | None = None,
    arms: list[ArmName] | None = None,
    settings: dict[str, Any] | None = None,
    retries: NonNegativeInt = 1,
) -> dict[str, str]:
    """Compare VCD, PAI, VAR and LACING, each with and without VIG.

    Args:
        rivals: By default all four. LACING trains each arm once more.
        arms: By default those in params.yaml, such as full and vig. The others are compared with the first.
        settings: Any other setting by its dotted name, such as {"generate.pai.alpha": 0.2}.
        retries: Times to try a failed stage again.
    """
    changes = settings or {}
    return run_pipeline(changes | method_changes(load_settings(WORKSPACE / PARAMS, changes), arms, rivals), retries)


if __name__ == "__main__":
    with exit_on_error():
        methods()
