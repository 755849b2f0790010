"""Peak memory of scoring as the records grow, and the cost of editing 1% of them. The model is tiny and random."""

import argparse
import io
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import measure
from benchmarks.random_llava import save_model, word
from visgain.storage import write_json_lines

IMAGES = 4000


def write_images(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    Image.effect_noise((32, 32), 40).convert("RGB").save(jpeg := io.BytesIO(), "JPEG")
    for number in range(IMAGES):
        (folder / f"{number}.jpg").write_bytes(jpeg.getvalue() + b"%d" % number)


def write_records(path: Path, count: int, edited: bool) -> None:
    random = np.random.default_rng(0)

    def record(number: int) -> dict[str, object]:
        words = [*map(word, random.integers(0, 900, 48).tolist()), *["w0"] * (edited and number % 100 == 0)]
        turns = [{"from": "human", "value": " ".join(words[:8])}, {"from": "gpt", "value": " ".join(words[8:])}]
        return {"image": f"{random.integers(IMAGES)}.jpg", "conversations": turns}

    write_json_lines(path, map(record, range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[40_000, 160_000])
    counts = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model, data = save_model(scratch / "model", "tiny"), scratch / "records.jsonl"
        write_images(scratch)
        for count in counts:
            os.environ["VISGAIN_CACHE"] = str(scratch / f"cache{count}")
            for label in ("from an empty cache", "with 1% edited"):
                write_records(data, count, edited="edited" in label)
                command = ["-m", "visgain", "score", data, "--model", model, "--out", scratch / "run"]
                measure(f"{count:,} records, {label}", *command, last_lines=2)


if __name__ == "__main__":
    main()
