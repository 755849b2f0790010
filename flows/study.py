"""The study in params.yaml: the pipeline for each condition and seed, and one set of tables for them all."""

from prefect import flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from pydantic import NonNegativeInt

from flows import WORKSPACE
from flows.pipeline import pipeline
from visgain.errors import exit_on_error
from visgain.layout import STUDY
from visgain.ownership import check_replaceable
from visgain.studies.plan import plan_study
from visgain.studies.results import write_study


@flow(name="visgain-study")
def study(retries: NonNegativeInt = 1) -> None:
    """Run every condition under `study` in params.yaml with every seed, and pool the results.

    Args:
        retries: Times to try a failed stage again.
    """
    check_replaceable(WORKSPACE / STUDY)
    for each in (replicates := plan_study(WORKSPACE)):
        pipeline.with_options(flow_run_name=f"{each.condition}-seed{each.seed}")(settings=each.changes, retries=retries)
    tables = write_study(WORKSPACE, replicates)
    get_run_logger().info("\n%s\nThese tables are in %s", tables, WORKSPACE / STUDY)
    create_markdown_artifact(tables, key="study", description="Arms over conditions and seeds")


if __name__ == "__main__":
    with exit_on_error():
        study()
