"""Time `dvc repro` with nothing to do over a large folder of images, beside DVC watching that folder itself."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import visgain
from benchmarks.harness import output_of


def seconds_of_repro(workspace: Path, target: str) -> float:
    started = time.perf_counter()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output_of(sys.executable, "-m", "dvc", "--cd", workspace, "repro", target, PATH=path)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600_000)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        images, data, ours, plain = (Path(scratch, name) for name in ("images", "records.json", "ours", "plain"))
        for number in range(count):
            if number % 100_000 == 0:
                (folder := images / str(number)).mkdir(parents=True)
            (folder / f"{number:012d}.jpg").write_text(str(number))
        Image.new("RGB", (32, 32)).save(images / "used.png")
        turns = [{"from": "human", "value": "What colour?"}, {"from": "gpt", "value": "Black."}]
        data.write_text(json.dumps([{"image": "used.png", "conversations": turns}]))

        visgain.init(ours, settings={"prepare": {}, "ingest.data": str(data), "ingest.images": str(images)})
        plain.mkdir()
        output_of(sys.executable, "-m", "dvc", "--cd", plain, "init", "--no-scm")
        stage = {"cmd": "touch out", "deps": [str(images)], "outs": ["out"]}
        (plain / "dvc.yaml").write_text(json.dumps({"stages": {"ingest": stage}}))
        os.environ["DVC_SITE_CACHE_DIR"] = str(Path(scratch, "site"))

        def measure(label: str, workspace: Path) -> None:
            first, *later = (seconds_of_repro(workspace, "ingest") for _ in range(3))
            print(f"{label}: first run {first:.1f} s, then {min(later):.1f} s", flush=True)

        measure("visgain", ours)
        measure("the folder as a DVC dependency", plain)
        images.rename(ours / "images")
        images.symlink_to(ours / "images")
        measure("visgain, with the folder inside the workspace", ours)


if __name__ == "__main__":
    main()
