from pathlib import Path

import pytest

import visgain
from tests.samples import MIXED, write_json
from tests.workspaces import repro
from visgain.settings import Settings, apply_changes, load_settings, parse_settings
from visgain.variants import Variant, arm_changes, method_changes, sweep_changes


def arms_run(changes):
    values = Settings().model_dump()
    apply_changes(values, changes)
    settings = parse_settings(values)
    return {name: (settings.arms[name].keep, settings.arms[name].seed) for name in settings.run_arms}


def test_keep_leaves_the_control_alone():
    assert arms_run(arm_changes(Settings(), None, 0.5, 3)) == {"full": (1, 3), "vig": (0.5, 3)}


def test_other_arms_leave_out_what_rests_on_the_rest():
    values = {"decode": {f"{arm}-x": {"arm": arm, "decoding": "pai"} for arm in ("full", "vig")}}
    assert list(arm_changes(parse_settings(values), ["vig"], None, None)["decode"]) == ["vig-x"]
    changes = method_changes(parse_settings(values), None, None)
    assert changes["run_arms"] == ["full", "vig", "full-dual", "vig-dual"]
    assert list(changes["decode"]) == [
        f"{arm}-{way}" for way in ("vcd", "pai", "var", "lacing") for arm in ("full", "vig")
    ]


def test_a_sweep_has_each_combination_once():
    assert arms_run(sweep_changes(Settings(), ["full", "paper"], [0.7, 0.125, 0.7], [0, 1])) == {
        "full": (1, 0),
        "full-seed1": (1, 1),
        "paper": (0.7, 0),
        "paper-seed1": (0.7, 1),
        "paper-keep12_5": (0.125, 0),
        "paper-keep12_5-seed1": (0.125, 1),
    }
    assert arms_run(sweep_changes(Settings(), ["vig"], [], [0, 1])) == {"vig": (None, 0), "vig-seed1": (None, 1)}
    assert arms_run(sweep_changes(Settings(), ["vig"], [0.7], [])) == {"vig-keep70": (0.7, 0)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["best"], [], []), "has no arm best, only full"),
        ((["full"], [0.5], []), "keep would have no effect on full"),
        ((None, [], range(65)), "more than 64 arms"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(visgain.VisgainError, match=message):
        sweep_changes(Settings(), *arguments)


def test_only_a_real_change_gets_a_folder_and_always_the_same(tmp_path):
    visgain.init(tmp_path)
    assert Variant(tmp_path, {"arms.paper.keep": 0.7, "train.warmup": 0.03}).root == tmp_path
    first, again = Variant(tmp_path, {"train.epochs": 2}), Variant(tmp_path, {"train.epochs": 2, "arms.vig.seed": 0})
    assert tmp_path != first.root == again.root != Variant(tmp_path, {"train.epochs": 3}).root
    assert first.changed == {"train.epochs": 2}
    with pytest.raises(visgain.VisgainError, match="epocs: no such setting"):
        Variant(tmp_path, {"train.epocs": 2})


@pytest.mark.parametrize(("named", "rerun"), [("data/pictures", set()), ("../images", {"ingest"})])
def test_a_variant_finds_relative_paths_and_shares_what_was_made(tmp_path, images, named, rerun):
    workspace = tmp_path / "work"
    own = {"prepare": {}, "ingest.data": "mine.json", "ingest.images": named, "model.name": str(images)}
    visgain.init(workspace, settings=own)
    write_json(workspace / "mine.json", MIXED)
    (workspace / "data").mkdir()
    (workspace / "data/pictures").symlink_to(images)
    repro(workspace, "ingest")
    before = (workspace / "params.yaml").read_text()
    variant = Variant(workspace, {"train.epochs": 2})
    variant.make()
    variant.make()
    assert repro(variant.root, "ingest") == rerun
    shard = Path("data/run/ingest/images/00000.tar")
    assert (variant.root / shard).read_bytes() == (workspace / shard).read_bytes()
    if not rerun:
        assert (variant.root / shard).stat().st_nlink > 1
    assert not (variant.root / ".dvc" / "cache").exists()
    assert load_settings(variant.root / "params.yaml").train.epochs == 2
    assert (workspace / "params.yaml").read_text() == before


def test_a_variant_never_writes_over_what_a_users_own_stage_made(tmp_path):
    visgain.init(tmp_path)
    stage = "  mine: {cmd: cat extra/in.txt params.yaml > extra/out.txt, outs: [extra/out.txt]}\n"
    graph = tmp_path / "dvc.yaml"
    graph.write_text(graph.read_text().replace("stages:\n", f"stages:\n{stage}"))
    (tmp_path / "extra").mkdir()
    for name in ("in", "out"):
        (tmp_path / "extra" / f"{name}.txt").write_text(f"the parent's {name}")
    variant = Variant(tmp_path, {"train.epochs": 2})
    variant.make()
    assert repro(variant.root, "mine") == {"mine"}
    assert (variant.root / "extra/out.txt").read_text().startswith("the parent's in")
    assert (tmp_path / "extra/out.txt").read_text() == "the parent's out"


def test_a_change_leaves_alone_what_a_yaml_alias_shares(tmp_path):
    (tmp_path / "params.yaml").write_text("arms: {vig: &rules {keep: 0.7}, twin: *rules}\nrun_arms: [vig, twin]")
    assert Variant(tmp_path, {"arms.vig.keep": 0.5}).changed == {"arms.vig.keep": 0.5}
