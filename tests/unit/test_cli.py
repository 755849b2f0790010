import inspect
import json
import re
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.samples import MIXED, record, write_json
from visgain import VisgainError, api, cli, settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def visgain(monkeypatch, capsys, tmp_path):
    """Runs a command in a folder with no workspace. Returns its output, or the message with which it failed."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["visgain", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or capsys.readouterr().out

    return command


def test_the_commands_work_without_a_workspace(visgain, tmp_path, images, idefics3):
    markup = "<script>alert(1)</script>"
    write_json(tmp_path / "data.json", [*MIXED, record("a.png", markup, markup, id=markup), record(markup, "?", "!")])
    scored = visgain(
        "score", "data.json", "--images", images, "--out", "run", "--model", idefics3, "--max-rejected", 0.1
    )
    assert "1 text-only, so not scored\n1 rejected" in scored
    assert re.search(r"\n9 records in [\d.]+ s: [\d.]+ records/s\n$", scored)
    assert "records: 5 kept of 9, and 1 text-only" in visgain("select", "run", "--keep", 0.5)
    assert "records 6, steps 2," in visgain("train", "run", "--set", "train.epochs=2")
    assert "records 8, steps 1," in visgain("train", "run", "--arm", "random", "--method", "lora")
    assert (tmp_path / "run" / "models" / "vig" / "model.safetensors").exists()

    assert visgain("report", "run") == "The report is in run/report.html\n"
    page = (tmp_path / "run" / "report.html").read_text()
    assert len(re.findall(r"VIG [-+][\d.]+", page)) == 9
    assert markup not in page
    assert page.count("&lt;script&gt;alert(1)") == 3  # the id, the question and the rejection
    assert "Kept by random" in page

    tokens, gains, vig = visgain("explain", "images/a.png", "What?", "a [red] circle", "--model", idefics3).splitlines()
    assert tokens.replace(" ", "").replace("␣", "") == "a[red]circle¶"
    assert len(gains.split()) == len(tokens.split())
    assert vig.startswith("VIG ")


def test_check_select_by_source_and_export(visgain, tmp_path, images, idefics3, capsys):
    write_json(tmp_path / "one.json", MIXED)
    write_json(tmp_path / "two.json", [MIXED[0], record("absent.png", "?", "!")])
    data = ["one.json", "two.json", "--images", images, "--model", idefics3]
    assert "`score` would stop" in visgain("check", *data, "--out", "bad")
    printed = capsys.readouterr().out
    assert "11 records, with 3 distinct images\n9 to score" in printed
    assert "  one.json: 8\n  two.json: 1\n" in printed
    assert "1 like position 10: missing image" in printed
    assert json.loads(visgain("check", *data, "--max-rejected", 0.1, "--json", "--out", "bad"))["passed"]
    visgain("score", *data, "--max-rejected", 0.1, "--out", "run")
    by_source = "select", "run", "--keep", 0.5, "--by-source"
    assert re.search(r"two.json: tau .*, 1 of 1 \(100%\) records", visgain(*by_source, "--arm", "paper"))
    assert re.search(r"(?s)two.json: 1 of 1 .*tokens in a record:.*records dropped:\n  \d \w+: ", visgain(*by_source))
    assert visgain("export", "run", "--to", "llava", "--out", "kept.json") == "6 records are in kept.json\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score absent.json --images images --out run", "the data file absent.json does not exist"),
        ("score data.json --images absent --out run", "the image folder absent does not exist"),
        ("score data.json --images images --out run --model ./absent", "can't load the model './absent'"),
        ("score data.json --images images --out data.json", "data.json"),
        ("score data.json --images images --out run --set score.batch=3", "score.batch: no such setting"),
        ("score data.json --images images --out run --set batch", "--set takes NAME=VALUE"),
        ("select run", "run/scores.parquet does not exist"),
        ("select run --set train.epochs=2", "train.epochs would have no effect here"),
        ("select run --keep 70", "keep: Input should be less than or equal to 1, got 70"),
        ("select run --keep 0.5 --budget 100", "--keep or --budget, not both"),
        ("score data.json --out run --model ./absent", "missing image: a.png"),
        ("check data.json --images images --out data.json", "is no list of rejected records"),
        ("export run --to hf --out out", "run/scores.parquet does not exist"),
        ("select run --keep nan", "keep: Input should be"),
        ("select run --arm ../up", "should match pattern"),
        ("select run --arm base", "no arm may be named 'base'"),
        ("train run", "run/scores.parquet does not exist"),
        ("explain absent.png What? This.", "the image absent.png does not exist"),
        ("explain data.json What? This.", "unreadable image"),
        ("init . --recipe coco", "needs --source"),
        ("init . --recipe scenes-study --source images", "omit --source"),
        ("select run --arm samples --set arms.samples.token_tau=0", "no effect with `tokens: all`"),
    ],
)
def test_mistakes_get_a_message_that_names_the_cause(visgain, tmp_path, images, arguments, message):
    write_json(tmp_path / "data.json", MIXED)
    failure = visgain(*arguments.split())
    assert failure.startswith("error: ")
    assert message in failure


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epochs: 1, epochs: 2}", "duplicate key"),
        ("train:\n\tepochs: 1", "not valid YAML"),
        ("trian: {}", "trian: no such setting"),
        ("run_arms: [best]", "run_arms names"),
        ("run_arms: []", "at least 1 item"),
    ],
)
def test_bad_params_are_named(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(VisgainError, match=message):
        settings.load_settings(tmp_path / "params.yaml")


def test_params_as_windows_saves_them(tmp_path):
    (tmp_path / "params.yaml").write_bytes("\ufefftrain:\r\n  learning_rate: 2e-5\r\n".encode())
    assert settings.load_settings(tmp_path / "params.yaml").train.learning_rate == 2e-5


def test_every_setting_is_documented():
    manual = (ROOT / "docs" / "settings.md").read_text()
    sections = [kind for kind in vars(settings).values() if isinstance(kind, type) and issubclass(kind, BaseModel)]
    assert [name for section in sections for name in section.model_fields if f"`{name}`" not in manual] == []


def test_notebooks_can_read_the_signature_of_each_public_function():
    signatures = {name: inspect.signature(own) for name, own in inspect.getmembers(api, inspect.isfunction)}
    assert "answer" in signatures["explain"].parameters
