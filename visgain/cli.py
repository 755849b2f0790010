"""The command line: each command calls the operation of the same name and prints what came of it."""

import json
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import visgain
from visgain.errors import VisgainError, exit_on_error
from visgain.processes import rank_and_count
from visgain.reporting.grades import result_text
from visgain.reporting.summaries import cache_text, check_text, count_lines, estimate_text, format_rate, selection_text
from visgain.settings import BENCHMARKS, Decoding, ExportFormat, Method, RecipeName, Reference, parse_assignments
from visgain.startup import collect_garbage_less
from visgain.storage import cache_folder
from visgain.workspace import upgrade_workspace

app = typer.Typer(
    help=visgain.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[list[Path], typer.Argument(help="JSON, JSONL, Parquet or tar files, a folder, or a hub data set.")]
ImageFolder = Annotated[Path | None, typer.Option(help="Where the image paths start from. [default: beside the data]")]
MaxRejected = Annotated[float | None, typer.Option(help="Share of bad records to allow. [default: 0.05]")]
FetchImages = Annotated[bool | None, typer.Option("--fetch-images", help="Download images that are named by URL.")]
Trained = Annotated[str | None, typer.Option(help="The model to train. [default: the one that scored]")]
RunFolder = Annotated[str, typer.Argument(help="The folder or URL that `score` wrote.")]
ArmName = Annotated[str, typer.Option(help="vig, paper, samples, random, full, or a name of your own.")]
Scorer = Annotated[str | None, typer.Option(help="A hub id or a folder. [default: SmolVLM-256M-Instruct]")]
ReferenceKind = Annotated[Reference | None, typer.Option(help="What stands in for the image. [default: blur]")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any setting, such as model.device=cpu.")
]
BenchmarkData = Annotated[str, typer.Option(help="Its official file or folder, `hub`, or owner/name@revision.")]
BenchmarkImages = Annotated[Path | None, typer.Option(help="The folder of its images. [default: beside the data]")]
Sample = Annotated[int | None, typer.Option(help="Only this many images. [default: all; 500 of COCO's annotations]")]
Protocol = Annotated[str | None, typer.Option(help="[default: the official one]")]
Assets = Annotated[Path | None, typer.Option(help="The synonym list or rubric. [default: beside the data, or fetched]")]
JudgeModel = Annotated[str | None, typer.Option(help="The judge's model. OpenAI's key is read from OPENAI_API_KEY.")]
JudgeUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint. [default: OPENAI_BASE_URL]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


@app.command()
def align(
    vision: Annotated[str, typer.Argument(help="A CLIP or SigLIP model: a hub id or a folder.")],
    language: Annotated[str, typer.Argument(help="A language model.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    data: Annotated[list[Path] | None, typer.Option(help="Captions to train the projector on.")] = None,
    images: ImageFolder = None,
    projector: Annotated[str | None, typer.Option(help="A checkpoint in LLaVA's own layout to take it from.")] = None,
    assignments: Assignments = None,
) -> None:
    """Make the paper's kind of scorer: a tower and a language model, joined but not yet instruction-tuned."""
    settings = parse_assignments(assignments)
    print_model(
        visgain.align(vision, language, out, data=data or (), images=images, projector=projector, settings=settings)
    )


def print_model(done: dict[str, Any]) -> None:
    if "steps" in done:
        print(
            "records {records:,}, steps {steps:,}, mean loss {mean_loss:.4f}".format(**done),
            *count_lines(done),
            sep="\n",
        )
    if done.get("rejected"):
        print(f"{done['rejected']:,} rejected: `visgain check` says why")
    print(f"The model is in {done['path']}")


@app.command()
def check(
    data: Data,
    images: ImageFolder = None,
    out: Annotated[Path | None, typer.Option(help="A Parquet file for the list of rejected records.")] = None,
    model: Scorer = None,
    max_rejected: MaxRejected = None,
    fetch_images: FetchImages = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Say what `score` would accept, cut and reject. No weights are loaded."""
    settings = parse_assignments(assignments)
    done = visgain.check(
        data, images, out=out, model=model, max_rejected=max_rejected, fetch_images=fetch_images, settings=settings
    )
    print(json.dumps(done) if as_json else check_text(done))
    if not done["to_score"] and done["text_only"]:
        raise VisgainError("no usable record has an image, so there is nothing to score")
    if not done["passed"]:
        raise VisgainError("more records are rejected than --max-rejected allows, so `score` would stop")


@app.command()
def score(
    data: Data,
    out: Annotated[str | None, typer.Option(help="The run: a folder, or a URL such as s3://bucket/run.")] = None,
    images: ImageFolder = None,
    model: Scorer = None,
    reference: ReferenceKind = None,
    max_rejected: MaxRejected = None,
    fetch_images: FetchImages = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Only predict time and disk, from a sample.")] = False,
    assignments: Assignments = None,
) -> None:
    """Measure how much each record and answer token depends on the image."""
    options: dict[str, Any] = {"model": model, "reference": reference, "settings": parse_assignments(assignments)}
    options |= {"max_rejected": max_rejected, "fetch_images": fetch_images}
    if estimate:
        print(estimate_text(visgain.estimate(data, images, **options)))
        return
    if not out:
        raise VisgainError("--out must name the run's folder")
    done, run = visgain.score(data, images, out, **options), out.rstrip("/")
    print(f"Scores are in {run}/scores.parquet", *count_lines(done), sep="\n")
    if done["rejected"]:
        print(f"{done['rejected']:,} rejected: see {run}/rejected.parquet")
    print(format_rate(done))


@app.command()
def select(
    run: RunFolder,
    keep: Annotated[
        float | None, typer.Option(help="Share of the records to keep. [default: all that pass the tests]")
    ] = None,
    budget: Annotated[int | None, typer.Option(help="Most active tokens, in place of --keep.")] = None,
    by_source: Annotated[
        bool | None, typer.Option("--by-source", help="Keep the share of each file or image folder, rounded up.")
    ] = None,
    source_field: Annotated[str | None, typer.Option(help="The field that names a record's source.")] = None,
    arm: ArmName = "vig",
    assignments: Assignments = None,
) -> None:
    """Choose the records and tokens to train on. No model is loaded."""
    settings = parse_assignments(assignments)
    done = visgain.select(
        run, keep=keep, budget=budget, by_source=by_source, source_field=source_field, arm=arm, settings=settings
    )
    print(selection_text(done))


@app.command()
def train(
    run: RunFolder,
    arm: ArmName = "vig",
    model: Trained = None,
    method: Annotated[Method | None, typer.Option(help="[default: full]")] = None,
    out: Annotated[Path | None, typer.Option(help="The model's directory. [default: RUN/models/ARM]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a different model there.")] = False,
    assignments: Assignments = None,
) -> None:
    """Train the projector and the language model on an arm's records and tokens."""
    settings = parse_assignments(assignments)
    done = visgain.train(run, arm=arm, model=model, method=method, out=out, overwrite=overwrite, settings=settings)
    if not rank_and_count()[0]:
        print_model(done)


@app.command()
def export(
    run: RunFolder,
    to: Annotated[ExportFormat, typer.Option(help="llava has the kept records alone, and the rest their masks too.")],
    out: Annotated[Path, typer.Option(help="A new file for llava, and a new folder for the rest.")],
    arm: ArmName = "vig",
    model: Annotated[
        str | None, typer.Option(help="The model to train. Required for swift and llamafactory. [default: the scorer]")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Write an arm's records and token masks for another trainer. No weights are loaded."""
    done = visgain.export(run, to, out, arm=arm, model=model, settings=parse_assignments(assignments))
    print("{records:,} records are in {path}".format(**done), *count_lines(done), sep="\n")


@app.command()
def report(run: RunFolder, assignments: Assignments = None) -> None:
    """Write an HTML page: the scores, what selection did, and a gallery of records."""
    print(f"The report is in {visgain.report(run, settings=parse_assignments(assignments))}")


@app.command()
def explain(
    image: Path,
    question: str,
    answer: str,
    model: Scorer = None,
    reference: ReferenceKind = None,
    assignments: Assignments = None,
) -> None:
    """Show one answer's tokens, coloured by how much they depend on the image."""
    from visgain.reporting.terminal import print_explanation

    settings = parse_assignments(assignments)
    explanation = visgain.explain(image, question, answer, model=model, reference=reference, settings=settings)
    print_explanation(explanation.pieces, explanation.vig)


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    benchmark: Annotated[str, typer.Option(help=", ".join(BENCHMARKS))],
    data: BenchmarkData,
    images: BenchmarkImages = None,
    out: Annotated[Path | None, typer.Option(help="For the answers and the result. [default: in evaluations/]")] = None,
    sample: Sample = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="[default: the benchmark's own]")] = None,
    decoding: Annotated[Decoding | None, typer.Option(help="[default: greedy]")] = None,
    protocol: Protocol = None,
    assets: Assets = None,
    judge: JudgeModel = None,
    judge_url: JudgeUrl = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Ask a model a benchmark's questions, save its answers and grade them."""
    with redirect_stdout(sys.stderr):  # whatever a library prints must not mix with the result
        result = visgain.eval(
            model,
            benchmark,
            data,
            images=images,
            out=out,
            sample=sample,
            max_new_tokens=max_new_tokens,
            decoding=decoding,
            protocol=protocol,
            assets=assets,
            judge=judge,
            judge_url=judge_url,
            settings=parse_assignments(assignments),
        )
    print(json.dumps(result) if as_json else result_text(result))


@app.command()
def grade(
    benchmark: Annotated[str, typer.Argument(help=", ".join(BENCHMARKS))],
    data: BenchmarkData,
    answers: Annotated[list[Path], typer.Option(help="In the benchmark's or LLaVA's format. Repeat it for parts.")],
    against: Annotated[list[Path] | None, typer.Option(help="Other answers, for paired differences.")] = None,
    images: BenchmarkImages = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the result and the judge's replies.")] = None,
    sample: Sample = None,
    protocol: Protocol = None,
    assets: Assets = None,
    judge: JudgeModel = None,
    judge_url: JudgeUrl = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Score answers that already exist, as the benchmark's official script does."""
    with redirect_stdout(sys.stderr):
        result = visgain.grade(
            benchmark,
            data,
            answers,
            against=against or (),
            images=images,
            out=out,
            sample=sample,
            protocol=protocol,
            assets=assets,
            judge=judge,
            judge_url=judge_url,
            settings=parse_assignments(assignments),
        )
    print(json.dumps(result) if as_json else result_text(result))


@app.command()
def init(
    folder: Path,
    recipe: RecipeName = "demo",
    source: Annotated[Path | None, typer.Option(help="The folder of the recipe's data.")] = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Renew an older workspace's graph, stages and flows.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Make a DVC workspace that runs the whole pipeline."""
    if not upgrade:
        visgain.init(folder, recipe=recipe, source=source, settings=parse_assignments(assignments))
    elif recipe != "demo" or source or assignments:
        raise VisgainError("--upgrade leaves params.yaml as it is, so it takes no other option")
    else:
        print(f"The earlier dvc.yaml, stages and flows are in {upgrade_workspace(folder)}")
    print(f"Now run `dvc repro` or `visgain ui` in {folder}")


@app.command()
def ui(
    folder: Annotated[Path, typer.Argument(help="A workspace.")] = Path(),
    prefect_port: Annotated[int, typer.Option(min=1, max=65535)] = 4200,
    mlflow_port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Start runs in Prefect and browse them in MLflow, on loopback, until Ctrl-C."""
    from visgain.ui import serve

    serve(folder, prefect_port, mlflow_port)


cache = typer.Typer(help="List or prune the saved work.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(cache, name="cache")


@cache.command("list")
def list_cache(as_json: AsJson = False) -> None:
    """Show each entry, with its size and its last use."""
    entries = visgain.list_cache()
    print(json.dumps(entries) if as_json else cache_text(entries, f"in {cache_folder()}"))


@cache.command()
def prune(
    days: Annotated[float, typer.Option(help="Remove what has gone unused for so long. 0 takes all.")] = 30,
    kind: Annotated[list[str] | None, typer.Option(help="Only this kind. [default: all but judge and runs]")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
) -> None:
    """Remove old entries. Those in use stay."""
    print(cache_text(visgain.prune_cache(days, kind or (), dry_run=dry_run), "would go" if dry_run else "removed"))


def main() -> None:
    collect_garbage_less()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C, temporary files are removed
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII locale lacks the tables' arrows
    with exit_on_error():
        app()
