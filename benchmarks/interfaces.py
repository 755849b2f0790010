"""The same job from Python, the command line, DVC and Prefect. The model is tiny, so what shows is all around it."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import visgain
from benchmarks.harness import output_of
from benchmarks.memory import write_images, write_records
from benchmarks.random_llava import save_model
from visgain.storage import write_json_lines

QUESTIONS = 200
PYTHON = """
import sys, visgain
data, questions, model = sys.argv[1:]
visgain.score(data, None, "run", model=model)
visgain.select("run")
for each in (model, visgain.train("run")["path"]):
    visgain.eval(each, "pope", questions, max_new_tokens=4)
visgain.report("run")
"""


def commands(data: Path, questions: Path, model: Path) -> dict[str, list[list[object]]]:
    ask = ["--benchmark", "pope", "--data", questions, "--max-new-tokens", 4]
    steps: list[list[object]] = [["score", data, "--out", "run", "--model", model], ["select", "run"], ["train", "run"]]
    steps += [["eval", model, *ask], ["eval", "run/models/vig", *ask], ["report", "run"]]
    return {
        "Python": [["-c", PYTHON, data, questions, model]],
        "commands": [["-m", "visgain", *step] for step in steps],
        "dvc repro": [["-m", "dvc", "repro"]],
        "flow": [["-m", "flows.pipeline"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[100, 10_000])
    counts = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model, data = save_model(scratch / "model", "tiny"), scratch / "data" / "records.jsonl"
        questions = data.with_name("coco_pope_random.json")
        write_images(data.parent)
        asked = ({"question_id": n, "image": f"{n // 5}.jpg", "text": f"w{n}", "label": "no"} for n in range(QUESTIONS))
        write_json_lines(questions, asked)
        settings: dict[str, object] = {
            "prepare": {},
            "model.name": str(model),
            "ingest.data": str(data),
            "ingest.images": None,
        }
        settings |= {"questions": {"pope": {"data": str(questions), "max_new_tokens": 4}}, "grade.assets": None}
        settings |= {"run_arms": ["vig"], "train.batch_size": 128}
        for count in counts:
            write_records(data, count, edited=False)
            for name, steps in commands(data, questions, model).items():
                visgain.init(workspace := scratch / f"{name} {count}", settings=settings)
                os.environ["VISGAIN_CACHE"], started = f"{workspace} cache", time.perf_counter()
                with chdir(workspace):
                    for step in steps:
                        output_of(sys.executable, *step)
                print(f"{count:,} records, {name}: {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
