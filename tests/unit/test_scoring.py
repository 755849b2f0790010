import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import visgain
from tests import tiny
from tests.parity import assert_matches_plain
from tests.plain import Plain
from tests.samples import DAMAGES, MIXED, picture, record, rows
from visgain import VisgainError
from visgain.models import families
from visgain.models.chat import template_text
from visgain.models.packing import pack_sequences
from visgain.scoring import engine


@pytest.mark.parametrize("reference", ["blur", "grey"])
@pytest.mark.parametrize(("batch_tokens", "seed"), [(1, 0), (150, 1), (100_000, 2)])
def test_gains_match_two_plain_passes_whatever_the_batch_and_order(score, idefics3, reference, batch_tokens, seed):
    shuffled = random.Random(seed).sample(MIXED, len(MIXED))
    run = score(shuffled, reference=reference, settings={"score.batch_tokens": batch_tokens})
    assert_matches_plain(run, Plain(idefics3), reference)


@pytest.mark.parametrize("onednn", [True, False])
def test_gains_match_on_either_cpu_kernel(score, idefics3, monkeypatch, onednn, capsys):
    monkeypatch.setattr("torch.backends.mkldnn.enabled", onednn)
    monkeypatch.setattr("visgain.models.cpu.onednn_attention_wins", lambda config: True)
    monkeypatch.setattr("visgain.models.cpu.onednn_linear_wins", lambda: True)
    monkeypatch.setattr("visgain.models.cpu.QUERY_BLOCK", 5)
    assert_matches_plain(score(), Plain(idefics3))
    assert "plain path" not in capsys.readouterr().err


def test_llava_gets_the_vicuna_template_and_matches(score, llava):
    run, plain = score(model=llava), Plain(llava, template_text("vicuna_v1"))
    assert_matches_plain(run, plain)
    assert plain.processor.decode(rows(run.scores)[1]["token_ids"]) == " Red</s> 2</s> Red</s>"


def test_a_template_without_a_stop_token_is_refused(score):
    with pytest.raises(VisgainError, match="no stop token after an answer"):
        score(settings={"model.template": tiny.STOPLESS_TEMPLATE})


def test_offsets_and_stops_describe_each_answer(score):
    run = score()
    scored, turns = rows(run.scores)[1], rows(run.records)[1]["turns"]
    spans = zip(scored["token_turns"], scored["starts"], scored["ends"], scored["stops"], strict=True)
    assert "".join("|" if stop else turns[turn]["text"][start:end] for turn, start, end, stop in spans) == "Red|2|Red|"


@pytest.mark.parametrize(("reference", "passes"), [("blur", 2 * 40), ("grey", 40 + 1)])
def test_each_distinct_image_goes_through_the_tower_once(score, images, monkeypatch, reference, passes):
    seen, family = [], families.FAMILIES["idefics3"]

    def counting(model, tiles, layout):
        seen.append(len(tiles))
        return family.encode(model, tiles, layout)

    score(MIXED[2:3])  # the check at start-up is remembered
    monkeypatch.setitem(families.FAMILIES, "idefics3", families.Family(**vars(family) | {"encode": counting}))
    for number in range(40):
        picture(100 + number, (30 + number, 40)).save(images / f"{number}.png")
    records = [record(f"{number}.png", "What?", answer) for answer in ("One.", "Two.") for number in range(40)]
    records += [record([f"{number}.png", f"{39 - number}.png"], "Which?", "Both.") for number in range(20)]
    score(records, reference=reference, settings={"score.feature_budget_gb": 0, "score.batch_tokens": 200})
    assert sum(seen) == passes


@given(st.lists(st.lists(st.integers(-2, 1), min_size=1, max_size=7), min_size=1, max_size=8))
def test_packing_holds_each_distinct_prefix_once(sequences):
    packing = pack_sequences([np.array(sequence) for sequence in sequences])
    assert len(packing.symbols) == len({tuple(row[: end + 1]) for row in sequences for end in range(len(row))})
    queries = np.concatenate([segment.path[segment.first_query :] for segment in packing.segments])
    assert queries.tolist() == list(range(len(packing.symbols)))
    for sequence, path in zip(sequences, packing.paths, strict=True):
        assert packing.symbols[path].tolist() == sequence
        assert packing.positions[path].tolist() == list(range(len(sequence)))


def test_every_record_is_scored_or_rejected(score):
    bad = [record("a.png", "What?", "A bear.<end_of_utterance>\nUser: more"), record("absent.png", "What?", "This.")]
    run = score([MIXED[0], *bad, MIXED[2]], max_rejected=0.5)
    assert [(row["position"], row["id"]) for row in rows(run.scores)] == [(0, "first"), (3, "7")]
    reasons = {row["position"]: row["reason"].split(":")[0] for row in rows(run.rejected)}
    assert reasons == {1: "control token in the text", 2: "missing image"}


def test_rejections_from_scoring_count_towards_the_limit_and_are_listed(score, tmp_path):
    with pytest.raises(VisgainError, match=r"1 of 10 records were rejected(.|\n)*control token"):
        score([*MIXED, record("a.png", "<pad>", "Yes.")], out="run")
    assert [row["position"] for row in rows(tmp_path / "run" / "rejected.parquet")] == [9]


def test_a_long_record_is_cut_at_a_turn_or_rejected(score):
    long = "A red circle. " * 30
    records = [
        record("a.png", "What?", "Red.", "More?", long),
        record("a.png", "What?", "Red."),
        record("a.png", "?", long),
    ]
    run = score(records, max_rejected=1, settings={"model.max_length": 50})
    cut, short = rows(run.scores)
    assert (cut["cut"], short["cut"], run.done["cut"]) == (True, False, 1)
    assert cut["gains"] == pytest.approx(short["gains"], abs=1e-4)
    assert rows(run.rejected)[0]["reason"].startswith("too long")


def test_only_new_records_are_scored_again(score):
    first = rows(score(MIXED[:4]).scores)
    run = score([record("c.png", "New?", "Yes."), *MIXED[:4]])
    assert (run.done["scored"], run.done["from_cache"]) == (4, 3)
    assert [row["gains"] for row in rows(run.scores)[1:]] == [row["gains"] for row in first]
    assert rows(run.rejected) == []


@pytest.mark.parametrize(
    "change",
    [
        {"score.reference": "grey"},
        {"blur.exact": True},
        {"model.dtype": "bfloat16"},
        {"model.max_length": 500},
        {"model.image_options": {}},
        {"model.template": tiny.SMOL_TEMPLATE.replace("<|im_start|>", "<|im_start|>Look. ")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_never_reuse_gains(score, change):
    score(MIXED[:2])
    assert score(MIXED[:2], settings=change).done["from_cache"] == 0


def test_other_weights_or_pixels_under_the_same_name_never_reuse_gains(score, tmp_path, images):
    model = tiny.save_idefics3(tmp_path / "model", seed=1)
    score(model=model)
    assert_matches_plain(score(model=tiny.save_idefics3(model, seed=2)), Plain(model))
    picture(99).save(images / "a.png")
    assert_matches_plain(score(model=model), Plain(model))


def test_an_interrupted_run_keeps_its_work_and_the_earlier_results(score, idefics3, monkeypatch):
    run = score(MIXED[:1])
    batches, score_batch = iter(range(3)), engine.score_batch

    def failing_later(*arguments):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return score_batch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "score_batch", failing_later)
        score(settings={"score.batch_tokens": 1})
    assert len(rows(run.scores)) == len(rows(run.records)) == 1
    assert score().done["from_cache"] == 2 + 3  # the first record is in the file twice
    assert_matches_plain(run, Plain(idefics3))


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_cache_files_are_made_again(score, idefics3, cache, capsys, damage):
    score()
    for path in [*(chunks := list(cache.rglob("*.parquet"))), *cache.rglob("*.safetensors")]:
        path.write_bytes(damage(path.read_bytes()))
    run, said = score(), capsys.readouterr().err
    assert run.done["from_cache"] == 0
    assert_matches_plain(run, Plain(idefics3))
    assert [f"the chunk {path} is damaged" in said for path in chunks] == [True, True]  # of blurs, and of gains


def test_features_stay_within_their_budget(score, cache):
    score(settings={"score.feature_budget_gb": 5000 / 1e9})  # one image's take 2 kB
    assert len(list(cache.rglob("*.safetensors"))) == 2


def test_a_folder_that_is_in_use_or_not_ours_is_left_alone(score, tmp_path):
    (tmp_path / "mine" / "blurred").mkdir(parents=True)
    (tmp_path / "mine" / "blurred" / "a.png").touch()
    with pytest.raises(VisgainError, match="not a file as visgain wrote it"):
        score(out="mine")
    with FileLock(score().root / ".visgain.lock"), pytest.raises(VisgainError, match="another visgain"):
        score()


@pytest.mark.parametrize(("fault", "message"), [("nan", "not finite"), ("missing", "lacks 1 weights")])
def test_broken_weights_are_an_error(score, idefics3, tmp_path, fault, message):
    model = shutil.copytree(idefics3, tmp_path / "model")
    weights = load_file(idefics3 / "model.safetensors")
    head = weights.pop("lm_head.weight")
    save_file(weights | ({"lm_head.weight": head * np.nan} if fault == "nan" else {}), model / "model.safetensors")
    with pytest.raises(VisgainError, match=message):
        score(model=model)


def test_explain_agrees_with_score_and_shows_the_whole_answer(score, images, idefics3):
    answer = "2 ours 🐻, 棕熊."
    scored = rows(score([record("a.png", "What?", answer)]).scores)[0]
    explanation = visgain.explain(images / "a.png", "What?", answer, model=idefics3, settings={"model.device": "cpu"})
    assert explanation.vig == pytest.approx(scored["vig"], abs=1e-4)
    assert "".join(piece.text for piece in explanation.pieces) == answer + "¶"
    assert sum(piece.gain for piece in explanation.pieces) == pytest.approx(sum(scored["gains"]), abs=1e-3)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "visgain.scoring.engine, visgain.training.loss, visgain.decoding.answering",
            {"polars", "dvc", "prefect", "mlflow"},
        ),
        ("visgain.selection.masks, visgain.evaluation.grade, visgain.reporting.page, visgain.stage", {"torch"}),
        ("visgain.data.ingest, visgain.data.references, visgain.evaluation.questions", {"torch"}),
        ("visgain.exporting.originals, visgain.scoring.check", {"torch"}),
        ("visgain.cli", {"torch", "polars", "dvc", "numpy"}),
    ],
)
def test_heavy_libraries_are_imported_only_where_needed(modules, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not absent & set(loaded.split())
