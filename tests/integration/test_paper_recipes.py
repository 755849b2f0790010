"""Each recipe through the real DVC, on tiny models that lie in the workspace under the published names."""

import json
import shutil
from dataclasses import replace

import pytest

import visgain
from tests.benchmark_files import official
from tests.samples import MIXED, write_json
from tests.workspaces import edit, metrics, repro
from visgain.data.coco import read_coco, write_coco
from visgain.graph import read_stages, upstream_of
from visgain.recipes.demo import make_demo
from visgain.settings import PrepareSettings, load_settings, parse_settings
from visgain.storage import PACKAGE

ON_A_CPU = {"cluster.address": None, "train.processes": 1}
SPREAD = {"cluster.workers": 1, "train.processes": 2}  # with Ray and FSDP, as the recipe has them
SMALL = {"download": {}, "analyse": {}, "run_arms": ["paper"], "grade.resamples": 10}


@pytest.mark.parametrize(
    ("recipe", "machine"),
    [
        ("llava-1.5-7b", SPREAD),
        ("llava-1.5-13b", ON_A_CPU),
        ("sharegpt4v-7b", ON_A_CPU),
        ("qwen2-vl-2b", ON_A_CPU),
    ],
)
def test_a_full_size_recipe_runs_from_its_files_to_a_report(tmp_path, images, published, tiny_model, recipe, machine):
    visgain.init(workspace := shutil.copytree(published.root, tmp_path / "work"), recipe=recipe, source=images)
    settings = load_settings(workspace / "params.yaml")
    assert (settings.train.batch_size, settings.train.learning_rate, settings.model.max_length) == (128, 2e-5, 2048)
    assert settings.run_arms == ["full", "paper"]
    assert {"download@pope", "attention@layers", "faith@arms"} < set(upstream_of(read_stages(workspace), "report"))
    if not settings.align:
        shutil.copytree(tiny_model("qwen2_vl"), workspace / settings.model.name)
    settings.ingest.data.parent.mkdir(exist_ok=True)
    write_json(settings.ingest.data, MIXED)
    pope = {"pope": {"data": str(official("pope", tmp_path / "pope")), "max_new_tokens": 2}}
    edit(workspace, {**SMALL, **machine, "questions": pope})
    assert ("align@stage1" in repro(workspace)) == bool(settings.align)
    assert (metrics(workspace, "score")["scored"], metrics(workspace, "train@paper")["records"]) == (8, 7)
    assert "POPE F1" in (workspace / "data/run/results.md").read_text()


def test_the_small_recipe_aligns_decodes_and_analyses(tmp_path, published, page):
    make_demo(tmp_path / "demo", PrepareSettings(source=PACKAGE / "recipes/photographs.json", train_images=4))
    source = tmp_path / "demo" / "evaluation"
    photos, classes = read_coco(source)
    write_coco(source, [replace(photo, captions=["Some shapes."]) for photo in photos], classes)
    label = "<b>$x$ & $"  # neither HTML nor matplotlib's mathematics
    shown = {label: str(source / "held-out-00.png"), "wrong": str(source / "held-out-01.png")}
    analyse = {
        "attention": {"layers": {"max_new_tokens": 3}},
        "distribution": {
            "sets": {
                "benchmarks": ["pope"],
                "sample": 5,
                "data": {
                    "demo": {"data": str(tmp_path / "demo/records.json"), "images": str(tmp_path / "demo/images")}
                },
            }
        },
        "faith": {"arms": {}},
        "swap": {"star": {"question": "What is it?", "answer": "A star.", "images": shown}},
    }
    settings = {"run_arms": ["vig"], "analyse": analyse, "decode": {"vig-vcd": {"arm": "vig", "decoding": "vcd"}}}
    settings |= {f"questions.{name}.max_new_tokens": 3 for name in ("pope", "chair", "blind-faith")}
    workspace = shutil.copytree(published.root, tmp_path / "work")
    visgain.init(workspace, recipe="coco-aligned", source=source, settings=settings)
    assert {"align@small", "decode@vig-vcd", "swap@star"} < repro(workspace)
    assert metrics(workspace, "align@small")["records"] == 6

    def figures(kind, name):
        return json.loads((workspace / f"data/run/analyses/{kind}@{name}.json").read_text())[kind]

    assert [(arm, len(own["mean"])) for arm, own in figures("attention", "layers").items()] == [("base", 2), ("vig", 2)]
    groups = figures("distribution", "sets")
    assert (list(groups), groups["benchmark: pope"]["records"]) == (
        ["training data", "data: demo", "benchmark: pope"],
        5,
    )
    assert groups["training data"]["mean"] == pytest.approx(metrics(workspace, "score")["mean_vig"])
    assert list(figures("faith", "arms")) == ["base", "vig", "vig-vcd"]
    for name, path in shown.items():
        alone = visgain.explain(path, "What is it?", "A star.", model=workspace / "data/aligned/small")
        assert figures("swap", "star")[name]["vig"] == pytest.approx(alone.vig, abs=1e-4)
    page.goto((workspace / "data/run/report.html").as_uri())
    assert page.locator("#analyses img").evaluate_all("plots => plots.map(plot => plot.naturalWidth > 0)") == [True] * 4
    assert page.get_by_role("row", name="vcd vig").count() == 1

    assert repro(workspace) == set()
    edit(workspace, {"decode": {}, "analyse.swap": {}})
    assert repro(workspace) == {"grade", "faith@arms", "report"}
    assert "vcd" not in (workspace / "data/run/results.md").read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"decode": {"x": {"arm": "random", "decoding": "pai"}}}, "needs the arm random"),
        ({"decode": {"full": {"arm": "vig", "decoding": "pai"}}}, "has the name of an arm"),
        ({"decode": {"x": {"arm": "vig", "decoding": "lacing"}}}, r"set arms\.vig\.lacing"),
        ({"analyse": {"faith": {"x": {}}}}, "needs the benchmark blind-faith"),
        ({"analyse": {"attention": {"x": {}}}}, "needs the benchmark chair"),
    ],
)
def test_what_would_fail_after_training_is_refused_before(values, message):
    with pytest.raises(visgain.VisgainError, match=message):
        parse_settings(values)
