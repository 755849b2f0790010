"""The operations that users call, from Python or through the command line. None needs a DVC workspace.

`settings` takes any setting by its dotted name, such as `{"train.epochs": 2}`. Each operation imports its own
libraries, so that `select` never waits for torch.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from visgain.errors import VisgainError
from visgain.locks import using_scores
from visgain.outputs import check_output
from visgain.ownership import check_run_outputs
from visgain.processes import rank_and_count
from visgain.run import Run
from visgain.settings import (
    OWN_TO_A_MODEL,
    STANDARD_ARMS,
    STANDARD_RULES,
    Decoding,
    ExportFormat,
    Method,
    Reference,
    Settings,
    apply_changes,
    known_benchmark,
    parse_settings,
    select_portable_settings,
)
from visgain.stores import is_url, local_path, opened, place_of

if TYPE_CHECKING:
    from visgain.scoring.explain import Explanation

Changes = Mapping[str, Any] | None
Paths = str | Path | Sequence[str | Path]


def align(
    vision: str | Path,
    language: str | Path,
    out: str | Path,
    *,
    data: Paths = (),
    images: str | Path | None = None,
    projector: str | Path | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Join a tower and a language model in the new folder `out`, and train their projector on captions or load one.

    The stage's settings go by `align.NAME`, such as `align.epochs`. Returns counts, the losses and the `path`.
    """
    check_output(target := local_path(out))
    if rank_and_count()[1] > 1:
        raise VisgainError("align runs on one machine, and starts its own ranks: use align.processes, not a launcher")
    given = {"vision": vision, "language": language, "projector": projector, "images": images}
    options = {f"align.model.{name}": value and str(value) for name, value in given.items()}
    own = {re.sub(r"^align\.", "align.model.", name): value for name, value in (settings or {}).items()}
    sections = ["align.model", "model.device", "model.dtype", "ingest.max_rejected", "score.feature_budget_gb"]
    try:
        chosen = combine({}, own, sections, options | {"align.model.data": as_paths(data) or None})
    except VisgainError as error:  # here the one entry has no name
        raise VisgainError(str(error).replace("align.model", "align")) from None
    from visgain.aligning.align import align_model

    return {**align_model("model", chosen, target), "path": target}


def check(
    data: Paths,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    model: str | Path | None = None,
    max_rejected: float | None = None,
    fetch_images: bool | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Count what `score` would accept, cut and reject, with no weights loaded. `out` gets the list of rejections."""
    from visgain.scoring.check import check_data

    options = data_options(data, images, model, max_rejected, fetch_images)
    return check_data(combine({}, settings, ["model", "ingest"], options), local_path(out) if out else None)


def score(
    data: Paths,
    images: str | Path | None,
    out: str | Path,
    *,
    model: str | Path | None = None,
    reference: Reference | None = None,
    max_rejected: float | None = None,
    fetch_images: bool | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Score records into the run `out`, a folder or a store's URL. Returns counts, and the seconds after loading."""
    from visgain.scoring.standalone import score_file

    chosen = score_settings(settings, reference, data, images, model, max_rejected, fetch_images)
    with opened(out, images=False) as run:
        return score_file(run, chosen)


def estimate(
    data: Paths,
    images: str | Path | None = None,
    *,
    model: str | Path | None = None,
    reference: Reference | None = None,
    max_rejected: float | None = None,
    fetch_images: bool | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Predict the `seconds` and `bytes` that `score` would take from an empty cache, by scoring a small sample."""
    from visgain.scoring.estimate import estimate_scoring

    return estimate_scoring(score_settings(settings, reference, data, images, model, max_rejected, fetch_images))


def score_settings(settings: Changes, reference: Reference | None, *data: Any) -> Settings:
    options = data_options(*data) | {"score.reference": reference}
    return combine({}, settings, ["model", "cluster", "ingest", "blur", "score"], options)


def data_options(
    data: Paths, images: str | Path | None, model: str | Path | None, max_rejected: float | None, fetch: bool | None
) -> dict[str, Any]:
    return {
        "ingest.data": as_paths(data),
        "ingest.images": images and Path(images).expanduser(),
        "ingest.max_rejected": max_rejected,
        "ingest.fetch_images": fetch,
        "model.name": model and str(model),
    }


def select(
    run: str | Path,
    *,
    keep: float | None = None,
    budget: int | None = None,
    by_source: bool | None = None,
    source_field: str | None = None,
    arm: str = "vig",
    settings: Changes = None,
) -> dict[str, Any]:
    """Choose an arm's records and mask their tokens. An arm with a new name starts from the rules of `vig`.

    Returns counts of records and tokens, and under `retention` those by source, length, yes or no, and reason.
    """
    given = {"keep": keep, "budget": budget, "by_source": by_source, "source_field": source_field}
    options = {f"arms.{arm}.{name}": value for name, value in given.items()}
    defaults = {"arms": {arm: STANDARD_RULES.get(arm, {})}, "run_arms": [arm]}
    rules = combine(defaults, settings, [f"arms.{arm}"], options).arms[arm]
    if keep is not None and rules.budget is not None:
        raise VisgainError("a budget of tokens chooses the share that is kept: give --keep or --budget, not both")
    from visgain.selection.masks import select_arm
    from visgain.selection.retention import summarize_retention

    with opened(run, images=False) as folder, using_scores(folder, f"select-{arm}"):
        return select_arm(folder, arm, rules) | {"retention": summarize_retention(folder, arm)}


def train(
    run: str | Path,
    *,
    arm: str = "vig",
    model: str | Path | None = None,
    method: Method | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    settings: Changes = None,
) -> dict[str, Any]:
    """Train on an arm's masks, by default from the model that scored. Returns counts, the losses and the `path`.

    The model is saved in `out`, or else in the run. A different model there is replaced only with `overwrite`.
    """
    options = {"train.model": model and str(model), "train.method": method}
    rank, ranks = rank_and_count()
    if ranks > 1 and is_url(run):
        raise VisgainError("under a launcher, the run must be a folder that all the machines share, and not a URL")
    with opened(run) as folder:
        check_arm(folder, arm)
        target = local_path(out) if out else folder.model(arm)
        check_run_outputs(folder, target)
        check_output(target, may_replace_model=True)
        with using_scores(folder, None if rank else f"train-{arm}"):
            chosen = with_arm(folder, arm, settings, ["train", "score.feature_budget_gb"], options)
            from visgain.training.train import train_arm

            done = train_arm(folder, arm, chosen, out=target, overwrite=overwrite)
            return {**done, "path": target if out else place_of(target, folder, run)}


def export(
    run: str | Path,
    to: ExportFormat,
    out: str | Path,
    *,
    arm: str = "vig",
    model: str | Path | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Write an arm for another trainer, in the tokens of `model`. Returns counts and the `path`.

    For `hf` and `webdataset`, whose collator checks the tokens, `model` is by default the scorer.
    """
    if to not in get_args(ExportFormat):
        raise VisgainError(f"there is no export to {to!r}, only to {', '.join(get_args(ExportFormat))}")
    if to == "llava" and (model or settings):
        raise VisgainError("the export to llava holds no tokens, so it takes neither a model nor settings")
    if to in ("swift", "llamafactory") and not model:
        raise VisgainError(f"an export to {to} holds one model's token ids: name the model to train with --model")
    own = [f"train.{name}" for name in OWN_TO_A_MODEL]
    check_output(target := local_path(out), is_directory=to != "llava")
    with opened(run) as folder, using_scores(folder):
        check_arm(folder, arm)
        chosen = with_arm(folder, arm, settings, own, {"train.model": model and str(model)})
        if to == "llava":
            from visgain.exporting.originals import export_originals

            return export_originals(folder, arm, target)
        from visgain.exporting.masked import export_masked

        return export_masked(folder, arm, to, target, chosen)


def check_arm(run: Run, arm: str) -> None:
    from visgain.tables import read_facts

    read_facts(run.scores)
    if arm not in (known := dict.fromkeys([*STANDARD_ARMS, *run.masked_arms()])):
        raise VisgainError(f"{run.root} has no arm '{arm}': select it first, or name one of {', '.join(known)}")


def with_arm(run: Run, arm: str, settings: Changes, sections: list[str], options: Changes) -> Settings:
    """The scorer's settings with these changes. A standard arm that has not been selected is selected now."""
    from visgain.selection.masks import select_arm
    from visgain.tables import read_facts

    scorer = select_portable_settings(read_facts(run.scores)["settings"])
    chosen = combine(scorer, settings, ["model", *sections, "ingest.max_rejected"], options)
    if arm not in run.masked_arms():
        select_arm(run, arm, STANDARD_ARMS[arm])
    return chosen


def report(run: str | Path, *, settings: Changes = None) -> Any:
    """Write a run's report with every arm that has been selected. Returns its path, or on a store its URL."""
    from visgain.reporting.page import write_report

    chosen = combine({}, settings, ["report"]).report
    with opened(run) as folder, using_scores(folder):
        if folder.grades.exists():
            raise VisgainError(
                f"{folder.report} is written by the pipeline, with its benchmarks: use `dvc repro report`"
            )
        write_report(folder, folder.masked_arms(), graded=False, settings=chosen)
        return place_of(folder.report, folder, run)


def explain(
    image: str | Path,
    question: str,
    answer: str,
    *,
    model: str | Path | None = None,
    reference: Reference | None = None,
    settings: Changes = None,
) -> "Explanation":  # noqa: UP037  # unquoted, inspect.signature would look it up, and it is imported late
    """The VIG of one answer, and its pieces with their gains."""
    options = {"model.name": model and str(model), "score.reference": reference}
    chosen = combine({}, settings, ["model", "blur", "score.reference"], options)
    from visgain.scoring.explain import explain_answer

    return explain_answer([Path(image).expanduser()], question, answer, chosen)[0]


def eval(
    model: str | Path,
    benchmark: str,
    data: str | Path,
    *,
    images: str | Path | None = None,
    out: str | Path | None = None,
    sample: int | None = None,
    max_new_tokens: int | None = None,
    decoding: Decoding | None = None,
    protocol: str | None = None,
    assets: str | Path | None = None,
    judge: str | None = None,
    judge_url: str | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Ask a model a benchmark's questions, save its answers in the official format, and grade them.

    `data` is a path, `hub`, or a hub data set as `owner/name@revision`.
    """
    options = benchmark_options(benchmark, data, images, sample, protocol, assets, judge, judge_url) | {
        "model.name": str(model),
        "generate.decoding": decoding,
        f"questions.{benchmark}.max_new_tokens": max_new_tokens,
    }
    sections = ["model", "cluster", f"questions.{benchmark}", "generate", "grade", "score.feature_budget_gb"]
    chosen = combine({}, settings, sections, options)
    from visgain.evaluation.standalone import evaluate_model

    return evaluate_model(benchmark, chosen, local_path(out) if out else None)


def grade(
    benchmark: str,
    data: str | Path,
    answers: Paths,
    *,
    against: Paths = (),
    images: str | Path | None = None,
    out: str | Path | None = None,
    sample: int | None = None,
    protocol: str | None = None,
    assets: str | Path | None = None,
    judge: str | None = None,
    judge_url: str | None = None,
    settings: Changes = None,
) -> dict[str, Any]:
    """Grade answers that exist, in one file or several. `against` adds paired differences from other answers."""
    options = benchmark_options(benchmark, data, images, sample, protocol, assets, judge, judge_url)
    chosen = combine({}, settings, [f"questions.{benchmark}", "grade"], options)
    from visgain.evaluation.standalone import grade_files

    return grade_files(benchmark, chosen, as_paths(answers), as_paths(against), local_path(out) if out else None)


def benchmark_options(name: str, *values: Any) -> dict[str, Any]:
    asking = [f"questions.{known_benchmark(name)}.{setting}" for setting in ("data", "images", "sample")]
    grading = [f"grade.{setting}" for setting in (f"protocols.{name}", "assets", "judge.model", "judge.url")]
    return dict(zip(asking + grading, values, strict=True))


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]


def combine(values: dict[str, Any], settings: Changes, sections: list[str], options: Changes = None) -> Settings:
    """Named options win over `settings`, which win over `values`. The operation reads only `sections`."""
    for name in settings or {}:
        if not any(f"{name}.".startswith(f"{section}.") for section in sections):
            raise VisgainError(f"{name} would have no effect here: this takes settings under {', '.join(sections)}")
    apply_changes(values, settings or {})
    apply_changes(values, {name: value for name, value in (options or {}).items() if value is not None})
    return parse_settings(values)
