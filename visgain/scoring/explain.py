"""Score one answer about one image, with no run folder."""

from dataclasses import dataclass, replace
from pathlib import Path

from visgain.data.blur import blur_to_png
from visgain.data.images import ImageFile, decode_image, read_image_file
from visgain.data.records import parse_record
from visgain.errors import VisgainError, reachable
from visgain.models.features import Features
from visgain.models.loading import load_vlm
from visgain.reporting.pieces import Piece, answer_pieces
from visgain.scoring.engine import Job, ScoringEngine
from visgain.scoring.results import result_row
from visgain.scoring.score import optimize_scorer
from visgain.settings import Settings


@dataclass
class MemoryImageStore:
    files: dict[str, ImageFile]

    def read(self, key: str) -> bytes:
        return self.files[key].data

    def size(self, key: str) -> tuple[int, int]:
        return self.files[key].size


@dataclass
class Explanation:
    vig: float
    pieces: list[Piece]


def explain_answer(paths: list[Path], question: str, answer: str, settings: Settings) -> list[Explanation]:
    """Against each of the images."""
    conversation = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    turns = parse_record({"image": str(paths[0]), "conversations": conversation}).turns
    jobs, images = [], {}
    for path in paths:
        if not reachable(path).is_file():
            raise VisgainError(f"the image {path} does not exist")
        file = read_image_file(path)
        images[file.key] = file
        jobs.append(Job("", turns, [file.key]))

    def blur_file(file: ImageFile) -> ImageFile:
        return replace(file, data=blur_to_png(decode_image(file.data), settings.blur.exact))

    blurred = None
    if settings.score.reference == "blur":
        blurred = MemoryImageStore({key: blur_file(file) for key, file in images.items()})
    vlm = load_vlm(settings.scorer_model)
    optimize_scorer(vlm, settings, record_count=0)
    engine = ScoringEngine(Features(vlm, budget_gb=0))
    explained = {}
    for result in engine.score_jobs(jobs, MemoryImageStore(images), blurred):
        if result.reason:
            raise VisgainError(result.reason)
        row = result_row(result)
        explained[result.job] = Explanation(row["vig"], answer_pieces(turns[1]["text"], 1, row))
    return [explained[job] for job in jobs]
