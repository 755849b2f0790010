"""The report: one HTML file that needs no network."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from visgain.data.rejections import count_by_kind
from visgain.ownership import check_run_outputs
from visgain.reporting.charts import data_url, distribution_chart, histogram, results_chart
from visgain.reporting.effects import Effects
from visgain.reporting.gallery import Card, choose_records, find_mismatches, make_cards
from visgain.reporting.paper import PAPER_ROWS
from visgain.reporting.pieces import END_OF_TURN, Piece
from visgain.reporting.results import estimates, results_table
from visgain.reporting.words import extreme_words, read_word_gains
from visgain.run import Run
from visgain.selection.answer_tokens import read_verdicts
from visgain.settings import ReportSettings, parse_settings
from visgain.storage import PACKAGE, digest, replacing
from visgain.tables import read_facts, scan_table

TEMPLATES = PACKAGE / "reporting" / "templates"
CARD_BYTES = 15_000_000  # the rest of the page does not grow with the data


def write_report(
    run: Run, arms: list[str], graded: bool, settings: ReportSettings, analyses: Sequence[tuple[str, str]] = ()
) -> dict[str, int]:
    check_run_outputs(run, run.report, run.results)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters["commas"] = "{:,}".format
    templates.filters["cut"] = lambda text, most: text if len(text) <= most else text[:most] + "…"
    scorer = parse_settings(read_facts(run.scores)["settings"])
    results = results_table(run, arms, graded, settings.note)
    effects = Effects(run, arms)
    rejected = scan_table(run.rejected).collect()
    bars = histogram(effects.scored["vig"].to_numpy())
    figures = estimates(run, arms) if graded else []
    macros: Any = templates.get_template("parts.html").module
    mismatches = find_mismatches(run, effects.accepted["source"])
    chosen = choose_records(effects.scored, mismatches, settings)
    cards = within_room(make_cards(run, arms, chosen, scorer.score.reference), macros.card)
    script = (TEMPLATES / "gallery.js").read_text(encoding="utf-8")

    page = templates.get_template("report.html").render(
        scorer=scorer,
        is_tuned=read_facts(run.scores).get("is_tuned", False),
        results_digest=digest(results.markdown().encode()),
        note=settings.note,
        arms=arms,
        shown_arm=next((arms.index(arm) for arm in ("vig", *effects.masking_arms) if arm in effects.masking_arms), 0),
        effects=effects,
        results=results if graded else None,
        results_chart=figures and results_chart(figures),
        analyses=[(kind, name, data_url(run.analysis(kind, name).read_bytes())) for kind, name in analyses],
        paper=PAPER_ROWS,
        distribution=distribution_chart(bars, effects.taus()),
        outside=bars.outside,
        verdicts=read_verdicts(run),
        words=extreme_words(read_word_gains(run)),
        mismatch_count=len(mismatches),
        suspects=[html for card, html in cards if card.suspect],
        gallery=[html for card, html in reversed(cards) if not card.suspect],
        legend=[(Piece(f"{gain:+g}" if gain else "0", gain), []) for gain in (-4, -1, -0.25, 0, 0.25, 1, 4)],
        end_of_turn=END_OF_TURN,
        rejected=len(rejected),
        reasons=count_by_kind(rejected),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    for path, text in ((run.report, page), (run.results, results.markdown())):
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    return {"records_shown": len(cards), "bytes": run.report.stat().st_size}


def within_room(cards: Iterator[Card], render: Any) -> list[tuple[Card, str]]:
    """The first cards that fit, each with its HTML, from the lowest VIG up."""
    fitting, room = [], CARD_BYTES
    for card in cards:
        html = render(card)
        if (room := room - len(html.encode())) < 0:
            break
        fitting.append((card, html))
    return sorted(fitting, key=lambda pair: (pair[0].vig, -pair[0].position))
