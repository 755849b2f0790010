"""The seconds that lmms-eval's Hugging Face model takes to answer. `generation.py` runs this in lmms-eval's Python."""

import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import Mock

from lmms_eval.api.instance import Instance
from lmms_eval.models.chat import huggingface
from PIL import Image


def as_messages(question: dict[str, Any]) -> list[dict[str, Any]]:
    image = {"type": "image", "url": Image.open(question["path"]).convert("RGB")}
    return [{"role": "user", "content": [image, {"type": "text", "text": question["prompt"]}]}]


def main(folder: Path, batch: int) -> None:
    asked = [json.loads(line) for line in (folder / "asked.jsonl").read_text().splitlines()]
    # With transformers 5, lmms-eval 0.7.3 picks a class that can't generate, and passes arguments that are refused.
    huggingface.AutoModel = huggingface.AutoModelForImageTextToText
    model = huggingface.Huggingface(str(folder / "model"), device="cpu", device_map="cpu", batch_size=batch)
    processor = model.processor
    model.processor = Mock(wraps=processor, side_effect=lambda videos, audios, **inputs: processor(**inputs))
    model.task_dict = {"task": {"test": asked}}
    options, metadata = {"max_new_tokens": asked[0]["limit"], "temperature": 0}, {"task": "task", "repeats": 1}
    requests = [
        Instance(
            "generate_until", (question["prompt"], as_messages, options, n, "task", "test"), 0, metadata | {"doc_id": n}
        )
        for n, question in enumerate(asked)
    ]
    started = time.perf_counter()
    answers = model.generate_until(requests)
    seconds = time.perf_counter() - started
    print(*(repr(answer.text[:80]) for answer in answers[:3]), seconds, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
