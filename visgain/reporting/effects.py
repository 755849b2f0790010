"""What each arm's selection did to the data, as tables."""

from dataclasses import dataclass, field

import polars as pl

from visgain.run import Run
from visgain.selection.masks import current_facts
from visgain.selection.ranking import classify_length
from visgain.selection.reasons import REASONS
from visgain.selection.retention import (
    LENGTH_LABELS,
    count_reasons,
    read_decisions,
    read_record_sizes,
    read_verdict_flags,
)
from visgain.settings import TAU_TOKEN_RULES, Arm

SOURCES_SHOWN = 25


@dataclass
class Cell:
    text: str
    share: float | None = None  # drawn as a bar


@dataclass
class Table:
    headings: list[str]
    rows: list[tuple[str, list[Cell]]] = field(default_factory=list)


class Effects:
    def __init__(self, run: Run, arms: list[str]) -> None:
        self.run, self.arms = run, arms
        self.facts = {arm: current_facts(run, arm) for arm in arms}
        self.masking_arms = [arm for arm in arms if self.facts[arm]["arm"]["tokens"] != "all"]
        self.accepted = read_record_sizes(run)
        source_arm = next((arm for arm in arms if Arm(**self.facts[arm]["arm"]).source_field), None)
        for arm in arms:
            is_kept, active_tokens, source = read_decisions(run, arm)
            columns = {kept(arm): is_kept, active(arm): active_tokens} | (
                {"source": source} if arm == source_arm else {}
            )
            self.accepted = self.accepted.with_columns(**columns)
        self.scored = self.accepted.drop_nulls("vig")

    def taus(self) -> dict[float, list[str]]:
        """The arms that use each threshold."""
        taus: dict[float, list[str]] = {}
        for arm, facts in self.facts.items():
            rules, metrics = facts["arm"], facts["metrics"]
            drops = metrics["records_kept"] < metrics["records_total"]
            if rules["tokens"] in TAU_TOKEN_RULES or (rules["records"] == "vig" and drops):
                taus.setdefault(metrics["tau"], []).append(arm + " (its lowest)" * Arm(**rules).per_source)
        return taus

    def funnel(self, rejected: int) -> Table:
        read, tokens = len(self.accepted) + rejected, int(self.scored["tokens"].sum())
        steps = [
            ("Records read", read, read),
            ("Accepted", len(self.accepted), read),
            ("With an image, so scored", len(self.scored), read),
            ("Scored and kept", "records_kept", read),
            ("Answer tokens of scored records", tokens, tokens),
            ("In kept records", "tokens_kept", tokens),
            ("Active: they carry loss", "tokens_active", tokens),
        ]
        table = Table(["", *(self.arms or ["No arm is selected"])])
        for label, count, whole in steps:
            if isinstance(count, int):
                table.rows.append((label, [part(count, whole)] * (len(table.headings) - 1)))
            elif self.arms:
                table.rows.append((label, [part(facts["metrics"][count], whole) for facts in self.facts.values()]))
        return table

    def by_source(self) -> Table:
        source = pl.col("source").replace("", "(no folder)")
        sizes = self.scored.group_by(source).len().sort(["len", "source"], descending=[True, False])
        shown = sizes["source"].head(SOURCES_SHOWN).to_list()
        labels = [*shown, f"{len(sizes) - len(shown):,} smaller sources"]
        numbers = source.replace_strict(shown, range(len(shown)), default=len(shown), return_dtype=pl.Int64)
        return self.kept_by("Source", numbers, labels)

    def by_length(self) -> Table:
        table = self.kept_by("Answer tokens in a record", classify_length(pl.col("tokens")), LENGTH_LABELS)
        if table.rows:
            tokens = self.scored["tokens"]
            whole, *own = (
                Cell(f"{each.to_numpy().mean():.1f}")
                for each in (tokens, *(tokens.filter(self.scored[kept(arm)]) for arm in self.arms))
            )
            table.rows.append(("Mean length", [whole, Cell(""), *own, *(Cell("") for _ in self.masking_arms)]))
        return table

    def kept_by(self, heading: str, numbers: pl.Expr, labels: list[str]) -> Table:
        masking = self.masking_arms
        sums = map(pl.sum, ["tokens", *map(kept, self.arms), *map(active, masking)])
        groups = self.scored.group_by(number=numbers).agg(pl.len(), pl.mean("vig"), *sums)
        table = Table([heading, "Records", "Mean VIG", *(f"Kept by {arm}" for arm in self.arms)])
        table.headings += [f"Active tokens, {arm}" for arm in masking]
        for group in groups.sort("number").iter_rows(named=True):
            cells = [Cell(f"{group['len']:,}"), Cell(f"{group['vig']:+z.3f}")]
            cells += [part(group[kept(arm)], group["len"]) for arm in self.arms]
            cells += [Cell(part(group[active(arm)], group["tokens"]).text) for arm in masking]
            table.rows.append((labels[group["number"]], cells))
        return table

    def by_reason(self) -> Table:
        counts = [count_reasons(self.run, arm) for arm in self.arms]
        table = Table(["Reason", *self.arms])
        for level, label in (("records", "Records dropped"), ("sentences", "Sentences masked")):
            for reason, meaning in REASONS.items():
                if any(reason in by_level[level] for by_level in counts):
                    cells = [Cell(f"{by_level[level].get(reason, 0):,}") for by_level in counts]
                    table.rows.append((f"{label}: {meaning}", cells))
        return table

    def yes_and_no(self, verdicts: pl.DataFrame) -> Table:
        table = Table(["", "Yes", "No", "Share of yes"])

        def add(label: str, yes: pl.Series) -> None:
            count = int(yes.sum())
            share = Cell(f"{count / len(yes):.0%}", count / len(yes)) if len(yes) else Cell("")
            table.rows.append((label, [Cell(f"{count:,}"), Cell(f"{len(yes) - count:,}"), share]))

        add("All scored records", verdicts["yes"])
        for arm in self.arms:
            kept_verdicts = read_verdict_flags(self.run, arm, verdicts)
            add(f"Kept by {arm}", kept_verdicts["yes"])
            if arm in self.masking_arms:
                add(f"Kept by {arm}, with loss on the word", kept_verdicts.filter("active")["yes"])
        return table


def kept(arm: str) -> str:
    return f"kept by {arm}"


def active(arm: str) -> str:
    return f"active in {arm}"


def part(count: int, whole: int) -> Cell:
    return Cell(f"{count:,} ({count / whole:.0%})", count / whole) if whole else Cell("0")
