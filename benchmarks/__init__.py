"""Measurements beside a plain two-pass scorer. Run each with `python -m benchmarks.NAME --help`."""
