"""The pipeline as a Prefect flow. `visgain ui` serves it, and `python -m flows.pipeline` runs it once."""

from typing import Any

from prefect import flow
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from flows import WORKSPACE
from flows.running import run_pipeline
from visgain.errors import exit_on_error
from visgain.layout import PARAMS
from visgain.settings import ArmName, Method, Reference, Seed, Share, load_settings
from visgain.variants import arm_changes


@flow(name="visgain")
def pipeline(
    keep: Share | None = None,
    arms: list[ArmName] | None = None,
    seed: Seed | None = None,
    model: str | None = None,
    reference: Reference | None = None,
    method: Method | None = None,
    epochs: PositiveInt | None = None,
    learning_rate: PositiveFloat | None = None,
    settings: dict[str, Any] | None = None,
    retries: NonNegativeInt = 1,
) -> dict[str, str]:
    """Score, select, train and evaluate. What you leave empty is as in params.yaml.

    Args:
        keep: Share of the records to keep, above 0 and up to 1, in the arms that select.
        arms: The arms to train, such as full, random, paper and vig.
        seed: Seeds the random rule and training, in every arm.
        model: A hub id or a folder.
        reference: What stands in for the image. The paper has blur, and grey is faster.
        method: Tune all the language model's weights, or LoRA, or only the projector.
        epochs: Passes over the kept records.
        learning_rate: The peak of the schedule.
        settings: Any other setting by its dotted name, such as {"train.batch_size": 16}.
        retries: Times to try a failed stage again.
    """
    named = {
        "model.name": (model or "").strip() or None,
        "score.reference": reference,
        "train.method": method,
        "train.epochs": epochs,
        "train.learning_rate": learning_rate,
    }
    changes = {**(settings or {}), **{name: value for name, value in named.items() if value is not None}}
    return run_pipeline(changes | arm_changes(load_settings(WORKSPACE / PARAMS, changes), arms, keep, seed), retries)


if __name__ == "__main__":
    with exit_on_error():
        pipeline()
