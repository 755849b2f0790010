"""Scoring speed beside the faster mode of the baseline, in one run."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import agreement, argument_parser, run_baseline, run_visgain

# Each has its options, and whether oneDNN is on. With it off, the matrix kernels are the baseline's.
DEFAULTS = {"blur": ([], True), "grey": (["--reference", "grey"], True)}
BREAKDOWN = {
    "blur without oneDNN": ([], False),
    "grey without oneDNN": (["--reference", "grey"], False),
    "blur in bfloat16": (["--set", "model.dtype=bfloat16"], True),
}


def compare(baseline: Path, records: Path, images: Path, variants: dict[str, tuple[list[str], bool]]) -> None:
    plain, expected = run_baseline(baseline, records, images, batch=0)
    batched, _ = run_baseline(baseline, records, images, batch=4)
    print(f"  baseline: {plain:.3f} records/s with --batch 0, {batched:.3f} with --batch 4", flush=True)
    for name, (options, onednn) in variants.items():
        rate, scores = run_visgain(records, images, *options, onednn=onednn)
        ratio = rate / max(plain, batched)
        print(f"  {name}: {rate:.3f} records/s, {ratio:.2f}x; {agreement(scores, expected)}", flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--mix", action="append", default=[], help="make_mix.py's options for one more workload")
    parser.add_argument("--breakdown", action="store_true", help="also time mix64.json without oneDNN, and in bfloat16")
    args = parser.parse_args()
    print("mix64.json")
    compare(args.baseline, args.baseline / "mix64.json", args.images, DEFAULTS | (BREAKDOWN if args.breakdown else {}))
    for options in args.mix:
        print(f"make_mix.py {options}")
        with tempfile.TemporaryDirectory() as scratch:
            records = Path(scratch, "mix.json")
            subprocess.run([sys.executable, args.baseline / "make_mix.py", records, *options.split()], check=True)
            compare(args.baseline, records, args.images, DEFAULTS)


if __name__ == "__main__":
    main()
