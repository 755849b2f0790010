"""`visgain eval` and `visgain grade`: one benchmark, with no workspace."""

import re
import time
from pathlib import Path
from typing import Any

from visgain.cache import scratch_folder
from visgain.errors import VisgainError
from visgain.evaluation.answers import answer_path, read_answer_file
from visgain.evaluation.benchmark import load_benchmark
from visgain.evaluation.downloads import download_data
from visgain.evaluation.grade import (
    Graded,
    check_result_files,
    choose_protocol,
    differences,
    grade_answers,
    grade_generated,
)
from visgain.evaluation.questions import read_questions, store_questions, without_image
from visgain.evaluation.source import Source
from visgain.hub import is_hub_name
from visgain.run import TRAINED_IMAGES, QuestionFolder
from visgain.settings import GradeSettings, ModelSettings, QuestionSettings, Settings
from visgain.storage import fingerprint, remove_drafts
from visgain.tables import read_facts, scan_table
from visgain.workers import open_host, seconds_starting


def locate(name: str, settings: Settings) -> tuple[QuestionSettings, GradeSettings]:
    """The data as a path, and the assets, which by default are looked for beside it."""
    choose_protocol(name, settings.grade)  # a slip should not cost a download, or an hour of generation
    benchmark, asking = load_benchmark(name), settings.questions[name]
    if is_hub_name(str(asking.data)):
        asking = asking.model_copy(update={"data": download_data(str(asking.data), benchmark.hub, benchmark.hub_files)})
    return asking, settings.grade.model_copy(update={"assets": settings.grade.assets or Source(asking).folder})


def evaluate_model(name: str, settings: Settings, out: Path | None) -> dict[str, Any]:
    if out:
        answer_path(name, out)
        check_result_files(name, out)
    asking, grading = locate(name, settings)
    # One tile is a default for cheap scoring and training. A model is evaluated as it was published or trained.
    model = settings.model.model_copy(update={"image_options": settings.model.image_options or {}})
    with scratch_folder() as scratch:
        asked, generated = QuestionFolder(Path(scratch, name)), Path(scratch, "answers.parquet")
        started = time.perf_counter()
        store_questions(name, Source(asking), asked.root, read_trained_images(model))
        seconds = time.perf_counter() - started

        from visgain.evaluation.generate import generate_answers

        with open_host(settings.cluster, model) as host:
            started = time.perf_counter()
            counts = generate_answers(host, settings.model.name, {name: asked}, generated, settings)
            seconds += time.perf_counter() - started - seconds_starting(host)
        del host  # a local judge may need its memory

        # The name differs with all that decides the result, so that no evaluation replaces another.
        label = re.sub(r"[^\w.-]", "_", Path(settings.model.name).name)
        key = fingerprint(read_facts(generated), grading.model_dump(mode="json"), choose_protocol(name, grading))
        folder = out or Path("evaluations", f"{label}-{name}-{key[:8]}")
        answers = answer_path(name, folder)
        remove_drafts(folder, of=f"*{name}.*")
        try:
            graded = grade_generated(name, asked, generated, folder, grading)
        except VisgainError as error:
            raise VisgainError(f"{error}\nThe answers are in {answers}, for `visgain grade`.") from None
    counts = {name: counts[name] for name in ("generated", "from_cache")}
    return graded.result | {"answers": str(answers), **counts, "seconds": seconds}


def read_trained_images(model: ModelSettings) -> set[str]:
    """Return the digests of the images that visgain has trained `model` on, if it has."""
    path = Path(model.absolute_name, TRAINED_IMAGES)
    return set(scan_table(path).collect()["key"]) if path.is_file() else set()


def grade_files(
    name: str, settings: Settings, answers: list[Path], against: list[Path], out: Path | None
) -> dict[str, Any]:
    if out:
        check_result_files(name, out)
    asking, grading = locate(name, settings)

    def grade(paths: list[Path]) -> Graded:
        files = [read_answer_file(load_benchmark(name).answers, path) for path in paths]
        source = Source(asking, answered=[row.id for file in files for row in file.rows])
        if any(file.unknown_columns is not None and file.path.samefile(source.path) for file in files):
            raise VisgainError(f"{source.path} is the benchmark's data, and its column 'answer' holds the labels")
        graded = grade_answers(name, list(map(without_image, read_questions(name, source))), files, grading)
        if "not_graded" in graded.result:
            raise VisgainError(graded.result["not_graded"])
        return graded

    graded = grade(answers)
    if against:
        graded.result["differences"] = differences(graded, grade(against))
    if out:
        graded.save(out)
    return graded.result
