"""How far the selections of two runs agree. Both must have scored the same records with the same tokenizer."""

import argparse
import sys

import numpy as np
import polars as pl
from scipy.stats import spearmanr

import visgain
from visgain.run import Run
from visgain.tables import read_facts, scan_table

ARM = "compared"


def selected(run: Run, keep: float) -> pl.DataFrame:
    visgain.select(run.root, keep=keep, arm=ARM, settings={f"arms.{ARM}.records": "vig"})
    scores = scan_table(run.scores).drop_nulls("vig")
    return scores.join(scan_table(run.mask(ARM)), "position", how="left", maintain_order="left").collect()


def overlap(first: np.ndarray, second: np.ndarray) -> str:
    same, chance = (first == second).mean(), first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean())
    shared, kappa = (first & second).sum() / first.sum(), (same - chance) / (1 - chance)
    return f"{shared:.1%} of the first's are the second's too ({second.mean():.1%} by chance), kappa {kappa:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Run, nargs=2)
    runs = parser.parse_args().runs
    if len({(facts["records"], facts["tokenizer"]) for facts in (read_facts(run.scores) for run in runs)}) > 1:
        sys.exit("the runs differ in their records or their tokenizer")
    for keep in (0.3, 0.5, 0.7):
        tables = [selected(run, keep) for run in runs]
        kept = [table["active"].is_not_null().to_numpy() for table in tables]
        active = [table.filter(kept[0] & kept[1])["active"].explode().to_numpy() for table in tables]
        print(f"keep {keep}\n  kept records: {overlap(*kept)}\n  active tokens where both keep: {overlap(*active)}")
    for name, values in {"vig": pl.col("vig"), "gains": pl.col("gains").explode()}.items():
        columns = [table.select(values).to_series() for table in tables]
        print(f"rank correlation of {len(columns[0]):,} {name}: {spearmanr(*columns).statistic:.2f}")


if __name__ == "__main__":
    main()
