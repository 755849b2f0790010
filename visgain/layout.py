"""Where things lie in a workspace, from its root."""

from pathlib import Path

from visgain.run import Run
from visgain.settings import TUNED_SCORER, Settings

PARAMS = Path("params.yaml")
DATA = Path("data")
RUN = Run(DATA / "run")
METRICS = DATA / "metrics"
PLOTS = DATA / "plots"
DOWNLOADS = DATA / "downloads"
ALIGNED = DATA / "aligned"
TUNED = TUNED_SCORER.parent
STUDY = DATA / "study"
WATCHED = DATA / "watched"  # fingerprints of what comes from outside
PREPARED = DATA / "prepared"  # and of what recipes made
VARIANTS = Path("variants")  # the workspaces of runs with other settings
PREFECT_HOME = Path(".prefect")
DATABASE = Path("mlflow.db")
ARTIFACTS = Path("mlruns")
LIBRARY = Path("visgain")
PIPELINE = ("dvc.yaml", "stages", "flows")


def metrics_file(stage: str) -> Path:
    return METRICS / f"{stage}.json"


def own_paths(root: Path, settings: Settings) -> set[Path]:
    """What belongs to the pipeline and its tools. The rest of a workspace may be the user's data."""
    made = [
        RUN.root,
        METRICS,
        PLOTS,
        DOWNLOADS,
        ALIGNED,
        TUNED,
        STUDY,
        WATCHED,
        PREPARED,
        *(DATA / recipe for recipe in settings.prepare),
    ]
    ours = [*map(Path, PIPELINE), PARAMS, LIBRARY, DATABASE, ARTIFACTS, PREFECT_HOME, VARIANTS]
    tools = map(Path, [".dvc", ".dvcignore", "dvc.lock", "dvc_plots", ".git", ".gitignore", "data/.gitignore"])
    return {*(root / path for path in [*made, *ours, *tools]), *root.glob(f"{DATABASE}*"), *root.glob(".venv*")}
