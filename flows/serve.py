"""Offer the flows to a Prefect server, and run those that it is asked for. `visgain ui` starts this."""

from typing import Any

from prefect import serve
from prefect.types.entrypoint import EntrypointType

from flows.methods import methods
from flows.pipeline import pipeline
from flows.study import study
from flows.sweep import sweep

RUNS_AT_ONCE = 4  # further ones wait as Late


def deployment(flow: Any, name: str) -> Any:
    summary = flow.description.partition("\n")[0]
    served = flow.to_deployment(name, description=summary, entrypoint_type=EntrypointType.MODULE_PATH)
    # For `X | None` the form would show a choice of types. A field with no default is simply empty, and takes null.
    for field in served._parameter_openapi_schema.properties.values():
        if "anyOf" in field:
            del field["default"]
            field.update(field.pop("anyOf")[0])
    return served


serve(
    deployment(pipeline, "pipeline"),
    deployment(sweep, "sweep"),
    deployment(methods, "methods"),
    deployment(study, "study"),
    limit=RUNS_AT_ONCE,
    query_seconds=1,
    print_starting_message=False,
)
