"""A short file for each stage in dvc.yaml. They run with `python -m`, or `select` would shadow Python's own."""

from visgain.startup import collect_garbage_less

collect_garbage_less()
