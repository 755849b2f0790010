"""The report's figures against plain loops over the run's files, and the page itself in a browser."""

import re
from collections import Counter, defaultdict

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import expect

import visgain
from tests.samples import MIXED, picture, record, rows
from tests.scored_runs import VIG_RULE
from visgain.analysis.charts import draw_swap
from visgain.reporting import page as report_page
from visgain.reporting.effects import Effects
from visgain.reporting.gallery import choose_records
from visgain.reporting.words import extreme_words, read_word_gains, word_gains
from visgain.selection.answer_tokens import read_verdicts
from visgain.settings import ReportSettings
from visgain.tables import read_facts, write_table

MARKUP = '</script><img src=x onerror="document.title=1">{{ 7*7 }}'
VERDICTS = ["Yes.", "no", "No, a star.", "No one is there.", "YES", "Yesterday.", "Yes, a circle"]


@pytest.fixture
def run(score, images):
    for folder in ("coco", "<b>gqa"):
        (images / folder).mkdir()
        picture(len(folder)).save(images / folder / "x.png")
    asked = [record("coco/x.png", "Is it?", answer, "Sure?", VERDICTS[-index]) for index, answer in enumerate(VERDICTS)]
    hostile = [record("<b>gqa/x.png", MARKUP, MARKUP, id=MARKUP), record(MARKUP, "?", "!"), record(None, "?", "Yes.")]
    scored = score([*MIXED, *hostile, *asked], max_rejected=0.1)
    visgain.select(scored.root, arm="full")
    visgain.select(scored.root, keep=0.6, settings=VIG_RULE)
    return scored


def texts(table):
    return {label: [cell.text for cell in cells] for label, cells in table.rows}


def test_words_have_the_sum_of_their_tokens(run, monkeypatch):
    monkeypatch.setattr("visgain.selection.answer_tokens.BATCH_RECORDS", 1)  # some hold only a text-only record
    turns, uses = {row["position"]: row["turns"] for row in rows(run.records)}, defaultdict(list)
    for row in rows(run.scores):
        sums = Counter()
        for turn, start, end, gain, stop in zip(
            *map(row.get, ("token_turns", "starts", "ends", "gains", "stops")), strict=True
        ):
            words = re.finditer(r"[^\W_]+", turns[row["position"]][turn]["text"])
            if not stop and (word := next((each for each in words if each.end() > start and each.start() < end), None)):
                sums[turn, word.start(), word[0].lower()] += gain
        for (*_, word), gain in sums.items():
            uses[word].append(gain)
    found = read_word_gains(run).rows_by_key("word", unique=True)
    assert found == {word: (len(gains), pytest.approx(np.mean(gains))) for word, gains in uses.items()}
    assert {"circle", "棕熊"} <= set(found)


def test_words_keep_their_marks_and_apostrophes():
    text = "'Don't' हिन्दी, 42"
    starts = np.arange(len(text))
    found = word_gains(text, starts, starts + 1, np.ones(len(text)))
    assert dict(found.select("word", "gain").iter_rows()) == {"don't": 5, "हिन्दी": 6, "42": 2}


def test_rare_words_are_not_ranked_and_none_is_at_both_ends():
    words = pl.DataFrame({"word": list("abcd"), "count": [2, 3, 3, 9], "gain": [9.0, 1, -1, 0]})
    _, most, least = extreme_words(words)
    assert [[row["word"] for row in end] for end in (most, least)] == [["b", "d"], ["c"]]


def test_the_tables_count_what_the_masks_hold(run):
    effects, masks = Effects(run, ["full", "vig"]), {row["position"]: row["active"] for row in rows(run.mask("vig"))}
    records = {row["position"]: row for row in rows(run.records)}
    scored = [records[row["position"]] | row for row in rows(run.scores) if row["vig"] is not None]
    kept = [row for row in scored if row["position"] in masks]

    funnel = {label: int(cells[1].split()[0]) for label, cells in texts(effects.funnel(1)).items()}
    tokens = [sum(len(row["gains"]) for row in each) for each in (scored, kept)]
    assert list(funnel.values()) == [19, 18, 16, 10, *tokens, sum(sum(masks[row["position"]]) for row in kept)]

    for source, cells in texts(effects.by_source()).items():
        own = [row for row in scored if (row["source"] or "(no folder)") == source]
        assert cells[:2] == [str(len(own)), f"{np.mean([row['vig'] for row in own]):+z.3f}"]
        assert cells[3].split()[0] == str(sum(row in kept for row in own))
        assert cells[4].split()[0] == str(sum(sum(masks.get(row["position"], [])) for row in own))
    lengths = texts(effects.by_length())
    assert lengths["5 to 16"][0] == str(sum(5 <= len(row["gains"]) <= 16 for row in scored))
    assert lengths["Mean length"][3] == f"{tokens[1] / len(kept):.1f}"

    says = {"Yes.": 0, "YES": 0, "Yes, a circle": 0, "no": 1, "No.": 1, "No, a star.": 1}
    counts = np.zeros((3, 2), int)
    for row in scored:
        for index, turn in enumerate(row["turns"]):
            if turn["role"] == "assistant" and turn["text"] in says:
                is_active = row in kept and masks[row["position"]][row["token_turns"].index(index)]
                counts[:, says[turn["text"]]] += [1, row in kept, is_active]
    balance = texts(effects.yes_and_no(read_verdicts(run)))
    labels = ["All scored records", "Kept by vig", "Kept by vig, with loss on the word"]
    assert [balance[label][:2] for label in labels] == counts.astype(str).tolist()
    assert effects.taus() == {min(row["vig"] for row in kept): ["vig"]}


def test_the_gallery_has_both_ends_and_an_even_spread():
    scored = pl.DataFrame({"position": range(1001), "source": "", "vig": np.arange(1001.0) - 2})
    chosen = choose_records(scored, pl.Series([600, 1, 40, 41]), ReportSettings(examples=3, gallery=5))
    assert sorted(chosen["position"]) == [0, 1, 2, 40, 250, 500, 600, 750, 998, 999, 1000]
    assert chosen.filter("suspect")["position"].to_list() == [600, 1, 40]


def test_cards_stop_at_the_size_limit_and_the_worst_record_stays(run, monkeypatch):
    whole = visgain.report(run.root).stat().st_size
    monkeypatch.setattr(report_page, "CARD_BYTES", 30_000)
    small = visgain.report(run.root).read_text()
    cards = re.findall(r"(?s)<article.*?</article>", small)
    assert 0 < sum(len(card.encode()) for card in cards) <= 30_000 < whole - len(small.encode()) + 30_000
    worst = min((row for row in rows(run.scores) if row["vig"] is not None), key=lambda row: row["vig"])
    assert f'data-position="{worst["position"]}"' in small


@pytest.mark.parametrize("records", [[MIXED[0]], [MIXED[2]]], ids=["one record", "text only"])
def test_a_run_with_no_arm_and_next_to_no_records_has_a_report(score, records):
    report = visgain.report(score(records, reference="grey").root).read_text()
    assert report.count("<article") == int("image" in records[0])


def test_the_same_run_gives_the_same_bytes(run):
    assert visgain.report(run.root).read_bytes() == visgain.report(run.root).read_bytes()


def test_the_page_searches_marks_masks_and_shows_markup_as_text(run, page):
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.goto(visgain.report(run.root, settings={"report.note": MARKUP}).as_uri())
    cards = page.locator("#gallery .card")
    expect(cards).to_have_count(12)
    page.get_by_role("button", name="Show more").click()
    expect(cards).to_have_count(16)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    page.get_by_label("Kept or dropped").select_option("kept")
    masks = {row["position"]: row["active"] for row in rows(run.mask("vig")) if row["active"]}
    assert {int(card.get_attribute("data-position")) for card in cards.all()} == set(masks)
    struck = "spans => spans.map(span => getComputedStyle(span).textDecorationLine === 'line-through')"
    for row in (row for row in rows(run.scores) if row["position"] in masks):
        tokens = pl.DataFrame({name: row[name] for name in ("token_turns", "stops", "ends")})
        # Tokens that end on the same character are one piece, and an empty one at the start joins the next.
        ends = pl.col("ends").replace(0, None).backward_fill()
        pieces = tokens.with_columns(ends, active=pl.Series(masks[row["position"]]))
        active = pieces.group_by(tokens.columns, maintain_order=True).agg(pl.any("active"))["active"]
        spans = page.locator(f'#gallery [data-position="{row["position"]}"] .answer span')
        assert spans.evaluate_all(struck) == (~active).to_list()
    page.get_by_label("Arm").select_option("full")
    assert not any(page.locator(".answer span").evaluate_all(struck))

    page.get_by_label("Search").fill("ONERROR gqa")
    expect(cards).to_have_count(1)
    assert cards.inner_text().count(MARKUP) == 3
    expect(page.locator("#rejected")).to_contain_text("onerror")
    expect(page.locator(".note")).to_have_text(MARKUP)
    assert (page.title(), faults) == ("visgain report", [])
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_page_gives_the_chosen_arms_reasons_and_lists_only_wrong_images_as_mismatches(score, page):
    description = "A red circle is at the top. " * 3
    answers = [description] * 22 + [f"{description}A {MARKUP} is at the top.", "No"]
    run = score([record("a.png", "Describe it.", answer) for answer in answers])
    scores = rows(run.scores)
    for index, row in enumerate(scores):
        is_false = [index >= 21 and (index != 22 or end > len(description)) for end in row["ends"]]
        row["gains"] = [-2.0 if flag else 2.0 for flag in is_false]
    schema = pl.read_parquet_schema(run.scores.read_bytes())
    write_table(pl.DataFrame(scores, schema), run.scores, **read_facts(run.scores))
    visgain.select(run.root, arm="full")
    visgain.select(run.root)
    page.goto(visgain.report(run.root).as_uri())
    assert [card.get_attribute("data-position") for card in page.locator("#suspects .card").all()] == ["21"]
    expect(page.locator("#selection tr", has_text="Records dropped: the image favours")).to_contain_text("01")
    page.get_by_role("button", name="Show more").click()
    assert sorted(page.locator("#gallery .reason:visible").all_inner_texts()) == [
        "Dropped: the image favours the opposite answer.",
        "Dropped: the image most likely does not match the text.",
        f"Masked “A {MARKUP[:38]}…”: the image does not support it.",
    ]
    page.get_by_label("Arm").select_option("full")
    expect(page.locator(".reason:visible")).to_have_count(0)


def test_the_plot_of_swapped_images_has_room_for_every_rows_gains():
    by_image = {label: {"vig": gain, "pieces": [("A", gain)]} for label, gain in (("right", 5.0), ("wrong", -7.0))}
    draw_swap([picture(1)] * 2, figure := Figure(), by_image)
    for low, high in (axes.get_ylim() for axes in figure.axes[1::2]):
        assert low <= -7 < 5 <= high
