"""Record the pipeline in MLflow: a parent run for each run of it, and a child for each stage that did work.

Only this package imports MLflow, and only in functions, since that takes seconds.
"""

# Set by a flow, which starts DVC once for each stage.
PIPELINE_RUN = "VISGAIN_PIPELINE_RUN"
PIPELINE_NAME = "VISGAIN_PIPELINE_NAME"
MLFLOW_UI = "VISGAIN_MLFLOW_UI"  # set by `visgain ui`, so that flows can link to it
