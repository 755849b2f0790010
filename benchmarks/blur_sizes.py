"""Agreement with the baseline at the three larger blur kernels, on photographs enlarged to reach them."""

import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.harness import agreement, argument_parser, run_baseline, run_visgain

WIDTHS = (640, 1280, 2400)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--records", type=int, default=64, help="how many of mix64.json's to use")
    args = parser.parse_args()
    records = json.loads((args.baseline / "mix64.json").read_text())[: args.records]
    for width in WIDTHS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name in {record["image"] for record in records}:
                photo = Image.open(args.images / name)
                enlarged = photo.resize((width, round(photo.height * width / photo.width)), Image.Resampling.LANCZOS)
                enlarged.save(folder / name, quality=92)
            (folder / "records.json").write_text(json.dumps(records))
            _, expected = run_baseline(args.baseline, folder / "records.json", folder, batch=0)
            _, scores = run_visgain(folder / "records.json", folder)
        print(f"{width} px wide, {len(records)} records: {agreement(scores, expected)}", flush=True)


if __name__ == "__main__":
    main()
