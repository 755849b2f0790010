"""Generation speed beside a plain `generate` loop, and beside lmms-eval, on the same questions in one run."""

import argparse
import base64
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.harness import format_scoring_image_options, output_of
from benchmarks.plain_generate import Plain
from visgain.data.coco import Photo, read_coco, write_coco
from visgain.evaluation.answers import join_answers, read_answer_file
from visgain.evaluation.benchmark import load_benchmark
from visgain.evaluation.questions import read_questions
from visgain.evaluation.source import Source
from visgain.settings import ModelSettings, QuestionSettings

IMAGES = {"pope": 8, "mmbench": 24, "chair": 32}


def write_workload(name: str, folder: Path, photos: list[Photo], classes: list[str], rng: random.Random) -> Path:
    """As in the official sets: 18 POPE questions about each image, and four rotations of each MMBench question."""
    if name != "mmbench":
        copies = [Photo(folder / photo.path.name, photo.width, photo.height, photo.boxes) for photo in photos]
        for copy, photo in zip(copies, photos, strict=True):
            copy.path.write_bytes(photo.path.read_bytes())
        write_coco(folder, copies, classes)
        (folder / "vocabulary.txt").write_text("\n".join(classes))
        return folder
    rows = []
    for index, photo in enumerate(photos):
        options = [photo.objects[0], *rng.sample(sorted(set(classes) - set(photo.objects)), 3)]
        for turn in range(4):
            row = {"index": index + turn * 10**6, "question": "Which of these objects can be seen in the image?"}
            turned = dict(zip("ABCD", options[turn:] + options[:turn], strict=True))
            rows.append(
                row | turned | {"answer": "ABCD"[-turn], "image": base64.b64encode(photo.path.read_bytes()).decode()}
            )
    pl.DataFrame(rows).write_csv(folder / "dev.tsv", separator="\t")
    return folder / "dev.tsv"


def last_line_of(*command: object, **environment: str) -> Any:
    return json.loads(output_of(*command, **environment).splitlines()[-1])


def run_visgain(name: str, data: Path, model: str, dtype: str) -> tuple[float, Any]:
    """With a cold cache. The time includes reading and storing the images, and leaves out model loading."""
    with tempfile.TemporaryDirectory() as scratch:
        options = [
            "--out",
            scratch,
            "--json",
            "--set",
            f"model.dtype={dtype}",
            "--set",
            "grade.protocols.chair=phrases",
            "--set",
            format_scoring_image_options(model),
        ]
        command = [sys.executable, "-m", "visgain", "eval", model, "--benchmark", name, "--data", data, *options]
        result = last_line_of(*command, VISGAIN_CACHE=str(Path(scratch, "cache")))
        return result["seconds"], read_answer_file(load_benchmark(name).answers, Path(result["answers"]))


def compare(name: str, data: Path, plain: Plain, args: argparse.Namespace) -> None:
    benchmark, source = load_benchmark(name), Source(QuestionSettings(data=data))
    questions = list(read_questions(name, source))
    asked = []
    for question in questions:
        assert question.image
        image = source.image(question.image, question.id)
        (path := source.folder / f"{image.key}.{image.extension}").write_bytes(image.data)
        asked.append({"prompt": question.prompt, "path": str(path), "limit": benchmark.max_new_tokens})

    seconds, file = run_visgain(name, data, args.model, "float32")
    plain_seconds, expected = plain.answer_all(asked)
    ours = [answer.text for answer in join_answers(benchmark, questions, [file])]
    gaps = [
        theirs.gap_at_first_difference(text) for text, theirs in zip(ours, expected, strict=True) if text != theirs.text
    ]
    print(f"{name}: {len(asked)} questions, {sum(len(answer.gaps) for answer in expected):,} new tokens")
    print(f"  plain loop: {plain_seconds:.1f} s\n  visgain: {seconds:.1f} s, {plain_seconds / seconds:.1f}x")
    print(f"  {len(gaps)} answers differ; the plain loop's two best logits were apart there by {gaps}", flush=True)
    if args.lmms_eval:  # it always runs in bfloat16
        halved, _ = run_visgain(name, data, args.model, "bfloat16")
        print(f"  visgain in bfloat16: {halved:.1f} s")
        pl.DataFrame(asked).write_ndjson(source.folder / "asked.jsonl")
        plain.save(source.folder / "model")
        for batch in args.lmms_batch or [1, 32]:
            theirs = last_line_of(args.lmms_eval, Path(__file__).with_name("lmms_eval_time.py"), source.folder, batch)
            ratios = f"{theirs / seconds:.1f}x, and {theirs / halved:.1f}x in bfloat16"
            print(f"  lmms-eval, batches of {batch}: {theirs:.1f} s; visgain is {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="a COCO-format folder")
    parser.add_argument("--model", default=ModelSettings().name, help="one of the SmolVLM family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(IMAGES), action="append")
    parser.add_argument("--images", type=int, help=f"by default {IMAGES}")
    parser.add_argument("--lmms-eval", help="the Python of an environment with lmms-eval")
    parser.add_argument("--lmms-batch", type=int, action="append", help="by default 1 and 32")
    args = parser.parse_args()
    rng, plain, (photos, classes) = random.Random(args.seed), Plain(args.model), read_coco(args.coco)
    crowded = [photo for photo in photos if len(photo.objects) >= 3]
    for name in args.only or IMAGES:
        with tempfile.TemporaryDirectory() as scratch:
            chosen = rng.sample(crowded, args.images or IMAGES[name])
            compare(name, write_workload(name, Path(scratch), chosen, classes, rng), plain, args)


if __name__ == "__main__":
    main()
