"""Where each file of a run lies. The command line and the DVC stages write the same layout."""

from pathlib import Path

TRAINING_LOG = "training.json"
TRAINED_IMAGES = "trained_images.parquet"  # in a model's directory


class QuestionFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.table = root / "questions.parquet"
        self.images = root / "images"


class Run:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.ingest = self.root / "ingest"
        self.records = self.ingest / "records.parquet"
        self.unreadable = self.ingest / "rejected.parquet"
        self.images = self.ingest / "images"
        self.blurred = self.root / "blurred"
        self.scores = self.root / "scores.parquet"
        self.rejected = self.root / "rejected.parquet"
        self.rejected_in_failure = self.root / "rejected.failed.parquet"
        self.graded = self.root / "graded"
        self.grades = self.root / "grades.json"
        self.analyses = self.root / "analyses"
        self.results = self.root / "results.md"
        self.report = self.root / "report.html"
        self.partial = self.root / ".visgain.partial"
        self.journal = self.root / ".journal"
        self.unfetched: list[Path] = []  # files of a run on a store that have no local copy

    def lock(self, job: str | None = None) -> Path:
        return self.root / (f".visgain.{job}.lock" if job else ".visgain.lock")

    def masked_arms(self) -> list[str]:
        return sorted(path.stem for path in self.mask("any").parent.glob("*.parquet"))

    def selection(self, arm: str) -> Path:
        return self.root / "selections" / f"{arm}.parquet"

    def mask(self, arm: str) -> Path:
        return self.root / "masks" / f"{arm}.parquet"

    def model(self, arm: str) -> Path:
        return self.root / "models" / arm

    def training_log(self, arm: str) -> Path:
        return self.model(arm) / TRAINING_LOG

    def questions(self, benchmark: str) -> QuestionFolder:
        return QuestionFolder(self.root / "questions" / benchmark)

    def answers(self, arm: str) -> Path:
        return self.root / "answers" / f"{arm}.parquet"

    def analysis(self, kind: str, name: str) -> Path:
        return self.analyses / f"{kind}@{name}.svg"
