"""The tables that `dvc plots` draws."""

import json
from pathlib import Path

import polars as pl

from visgain.reporting.charts import histogram
from visgain.reporting.results import estimates
from visgain.run import Run
from visgain.storage import replacing
from visgain.tables import scan_table


def write_plots(run: Run, arms: list[str], folder: Path) -> None:
    bars = histogram(scan_table(run.scores).select("vig").drop_nulls().collect()["vig"].to_numpy())
    tables = {"vig": pl.DataFrame({"vig": (bars.edges[:-1] + bars.edges[1:]) / 2, "records": bars.counts})}
    for arm in arms:
        loss = json.loads(run.training_log(arm).read_text(encoding="utf-8"))["loss"]
        tables[f"loss/{arm}"] = pl.DataFrame({"loss": loss}).with_row_index("step", 1)
    if rows := estimates(run, arms):
        for (name,), table in pl.DataFrame(rows).group_by("name"):
            tables[f"results/{name}"] = table.select("arm", "value", "low", "high")
    with replacing(folder) as draft:
        for kind in ("loss", "results"):
            (draft / kind).mkdir(parents=True)
        for name, table in tables.items():
            table.write_csv(draft / f"{name}.csv")
