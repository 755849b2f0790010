"""Each command on inputs that nothing was tuned to, with scoring beside the baseline."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import argument_parser, format_scoring_image_options, measure, rate_of, run_baseline
from visgain.storage import write_json_lines


@dataclass
class Workload:
    records: int = 6
    per_image: int = 2
    turns: int = 1
    words: int = 30  # in an answer
    width: int | None = None
    tiling: bool = False
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"


WORKLOADS = {
    "long answers": Workload(words=700),
    "40 turns": Workload(turns=40, words=4),
    "4000 px": Workload(width=4000),
    "tiling": Workload(records=2, tiling=True),
    "no repeated image": Workload(per_image=1),
    "500M": Workload(model="HuggingFaceTB/SmolVLM-500M-Instruct"),
}


def write_records(workload: Workload, photographs: Path, words: list[str], folder: Path) -> Path:
    paths, text = sorted(photographs.glob("*.jpg")), iter(words * 100)
    records = []
    for number in range(workload.records):
        photo: Image.Image = Image.open(paths[number // workload.per_image])
        if workload.width:
            photo = photo.resize((workload.width, photo.height * workload.width // photo.width))
        photo.save(folder / (name := f"{number // workload.per_image}.jpg"), quality=92)
        turns = [
            {"from": role, "value": " ".join(next(text) for _ in range(length))}
            for _ in range(workload.turns)
            for role, length in (("human", 8), ("gpt", workload.words))
        ]
        records.append({"image": name, "conversations": turns})
    (folder / "records.json").write_text(json.dumps(records))
    return folder / "records.json"


def time_commands(workload: Workload, baseline: Path, data: Path) -> None:
    folder, run = data.parent, data.parent / "run"
    os.environ["VISGAIN_CACHE"] = str(folder / "cache")
    own: list[Any] = ["--model", workload.model, *["--processor", "{}"] * workload.tiling]
    plain = max(run_baseline(baseline, data, folder, batch, *own)[0] for batch in (0, 4))
    options = ["--model", workload.model, *["--set", "model.image_options={}"] * workload.tiling]
    measure("check", "-m", "visgain", "check", data, *options, last_lines=0)
    rate = rate_of("-m", "visgain", "score", data, "--out", run, *options)
    print(f"  score: {rate:.3f} records/s, {rate / plain:.2f}x the baseline's {plain:.3f}", flush=True)
    for command, *more in (["select"], ["train"], ["export", "--to", "hf", "--out", folder / "out"], ["report"]):
        measure(str(command), "-m", "visgain", command, run, *more, last_lines=0)
    first = json.loads(data.read_text())[0]
    question, answer = (turn["value"] for turn in first["conversations"][:2])
    measure("explain", "-m", "visgain", "explain", folder / first["image"], question, answer, *options, last_lines=0)
    asked = ({"question_id": n, "image": first["image"], "text": f"{n}: {answer}", "label": "no"} for n in range(6))
    write_json_lines(questions := folder / "coco_pope_random.json", asked)
    pope = ["--data", questions, "--out", folder / "answers"]
    options[:2] = [workload.model, "--max-new-tokens", "8", "--set", format_scoring_image_options(workload.model)]
    measure("eval", "-m", "visgain", "eval", *options, "--benchmark", "pope", *pope, last_lines=0)
    measure("grade", "-m", "visgain", "grade", "pope", *pope, "--answers", folder / "answers/pope.jsonl", last_lines=0)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    args = parser.parse_args()
    mix = json.loads((args.baseline / "mix64.json").read_text())
    words = [each for record in mix for each in record["conversations"][1]["value"].split() if each.isalpha()]
    for name in args.only or WORKLOADS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            time_commands(
                WORKLOADS[name], args.baseline, write_records(WORKLOADS[name], args.images, words, Path(scratch))
            )


if __name__ == "__main__":
    main()
