"""The real DVC, on a scratch workspace with a tiny model."""

import json
import re
import shutil
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import visgain
from tests.samples import MIXED, assert_same_scores, parquet, picture, png, write_json
from tests.servers import completion, hub_of
from tests.workspaces import (
    ARM_STAGES,
    call,
    commit,
    edit,
    metrics,
    mlflow_client,
    parent_of,
    repro,
    run_of,
    stages_run,
)
from visgain.graph import read_stages
from visgain.layout import RUN
from visgain.run import Run
from visgain.settings import load_settings
from visgain.stage_outputs import RECORDS
from visgain.storage import PACKAGE
from visgain.tables import read_facts
from visgain.watch import INTERFACE_MODULES


def test_the_results_cover_the_base_model_and_each_arm(finished):
    heading, _, kept, *rest = (finished / "data/run/results.md").read_text().splitlines()
    assert heading.replace(" ", "") == "||base|vig|"
    selected = metrics(finished, "mask@vig")
    assert f"{selected['records_kept']} of {selected['records_total']}" in kept
    assert f"{metrics(finished, 'grade')['vig']['pope']['f1']:.1f}" in next(row for row in rest if "POPE F1" in row)
    assert "CHAIRs" in (finished / "data/run/report.html").read_text()
    assert metrics(finished, "train@vig")["images_encoded"] == 0


def test_grades_have_paired_differences_and_equal_those_of_the_saved_files(finished):
    run = finished / "data" / "run"
    grades = json.loads((run / "grades.json").read_text())
    base, vig = (grades["arms"][arm]["chair"]["metrics"]["words"]["value"] for arm in ("base", "vig"))
    assert grades["differences"]["vig - base"]["chair"]["words"]["value"] == pytest.approx(vig - base)
    assert "vig - base" in (run / "results.md").read_text()
    settings = load_settings(finished / "params.yaml")
    for name, result in grades["arms"]["vig"].items():
        [answers] = (run / "graded" / "vig").glob(f"{name}.json*")
        options = {"protocol": result["protocol"], "assets": finished / settings.grade.assets}
        assert visgain.grade(name, finished / settings.questions[name].data, answers, **options) == result


def test_a_new_judge_only_grades_again_and_its_key_is_recorded_nowhere(workspace, serve):
    (workspace / "data/rubrics").mkdir()
    shutil.copy(workspace / "data/demo/assets/vocabulary.txt", workspace / "data/rubrics")
    (workspace / "data/rubrics/eval_gpt4.py").write_text("template = '{} {} {} {}'")
    edit(workspace, {"grade.protocols.mmhal": "official", "grade.assets": "data/rubrics"})
    assert repro(workspace) == {"grade", "report"}
    assert re.search(r"MMHal +\| not judged +\| not judged", (workspace / "data/run/results.md").read_text())
    assert len(json.loads((workspace / "data/run/graded/vig/mmhal.json").read_text())) == 4

    judge = serve(lambda _: completion("Rating: 5"))
    assert repro(workspace, OPENAI_BASE_URL=judge.url, OPENAI_API_KEY="sk-hunter2") == {"grade", "report"}
    assert metrics(workspace, "grade")["vig"]["mmhal"] == {"score": 5, "hallucination_rate": 0}
    assert judge.requests[0].headers["Authorization"] == "Bearer sk-hunter2"
    files = [path for path in workspace.parent.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in files if b"sk-hunter2" in path.read_bytes()] == []


def test_a_hub_data_set_is_a_stage_of_its_own(workspace, serve):
    row = {"questionId": "1", "question": "Total?", "answers": ["7"], "image": {"bytes": png(0), "path": None}}
    hub = serve(hub_of("lab/docs", {"DocVQA/validation-00000-of-00001.parquet": parquet([row])}))
    edit(workspace, {"download.docvqa": "lab/docs", "questions.docvqa.data": "data/downloads/docvqa"})
    on_loopback = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(workspace.parent / "hub"), "HF_TOKEN": ""}
    assert repro(workspace, "questions@docvqa", **on_loopback) == {"download@docvqa", "questions@docvqa"}
    assert metrics(workspace, "questions@docvqa")["questions"] == 1


def test_a_second_run_does_no_work(finished):
    assert repro(finished) == set()


def test_the_graph_and_the_plots_show(workspace):
    edges = call(workspace, "dvc", "dag", "--dot")
    assert all(f'"{first}" -> "{second}"' in edges for first, second in pairwise(["blur", "score", *ARM_STAGES]))
    assert "report" in call(workspace, "dvc", "dag", "--collapse-foreach-matrix")
    plots = json.loads(call(workspace, "dvc", "plots", "show", "--json"))
    assert not plots.get("errors")
    values = {name: own[0]["content"]["data"]["values"] for name, own in plots["data"].items()}
    assert sum(int(bar["records"]) for bar in values["data/plots/vig.csv"]) == metrics(workspace, "score")["scored"]
    assert len(values["data/plots/loss/vig.csv"]) == metrics(workspace, "train@vig")["steps"]
    assert [row["arm"] for row in values["data/plots/results/pope.f1.csv"]] == ["base", "vig"]


def test_an_experiment_reruns_one_arm_and_the_old_value_comes_back_from_the_cache(finished, workspace):
    output = call(workspace, "dvc", "exp", "run", "--name", "few", "-S", "arms.vig.keep=0.3")
    assert stages_run(output) == {*ARM_STAGES, "grade", "report"}
    change = json.loads(call(workspace, "dvc", "metrics", "diff", "--json"))["data/metrics/mask@vig.json"]
    assert (
        change["records_kept"]["new"] < change["records_kept"]["old"] == metrics(finished, "mask@vig")["records_kept"]
    )
    parent = parent_of(workspace, "report")
    assert (parent.info.run_name, parent.data.params["arms.vig.keep"]) == ("few", "0.3")
    assert parent.data.tags["made_by.score"] == metrics(finished, "score")["mlflow_run"]

    edit(workspace, {"arms.vig.keep": 0.7})
    assert repro(workspace) == set()
    assert metrics(workspace, "train@vig") == metrics(finished, "train@vig")


def test_an_experiment_in_a_temporary_folder_is_tracked_in_the_workspace(workspace):
    output = call(workspace, "dvc", "exp", "run", "--temp", "--name", "apart", "-S", "report.examples=1")
    assert stages_run(output) == {"report"}
    assert call(workspace, "git", "status", "--short") == ""
    assert len(mlflow_client(workspace).search_runs(["1"], "attributes.run_name = 'apart'")) == 1


def test_a_clone_that_pulls_has_nothing_to_do_and_gets_its_lineage_back(finished, workspace, tmp_path):
    call(workspace, "dvc", "remote", "add", "--default", "shelf", tmp_path / "shelf")
    commit(workspace)
    call(workspace, "dvc", "push")
    call(workspace, "git", "clone", "--quiet", ".", clone := tmp_path / "elsewhere" / "clone")
    call(clone, "dvc", "pull")
    assert repro(clone) == set()
    assert call(clone, "git", "status", "--short") == ""
    assert (clone / "data/run/report.html").read_bytes() == (finished / "data/run/report.html").read_bytes()

    for examples in (1, 2):
        edit(clone, {"report.examples": examples})
        assert repro(clone) == {"report"}
    client = mlflow_client(clone)
    [trained] = client.search_runs(["1"], "tags.stage = 'train@vig'")
    assert run_of(clone, "report").data.tags["made_by.train.vig"] == trained.info.run_id
    assert len(client.get_metric_history(trained.info.run_id, "loss")) == metrics(finished, "train@vig")["steps"]
    assert trained.data.metrics["pope.f1"] == metrics(finished, "grade")["vig"]["pope"]["f1"]


def test_an_edit_to_the_library_reruns_only_what_runs_it(workspace, tmp_path):
    library = shutil.copytree(PACKAGE, tmp_path / "site" / "visgain")
    installed = {"PYTHONPATH": str(library.parent)}
    (library / "scoring" / "__pycache__").mkdir(exist_ok=True)
    (library / "scoring" / "__pycache__" / "new.pyc").touch()
    assert repro(workspace, **installed) == set()
    assert (workspace / "visgain").resolve() == library
    with (library / "reporting" / "templates" / "report.css").open("a") as file:
        file.write("/* edited */")
    assert repro(workspace, **installed) == {"report"}
    assert "/* edited */" in (workspace / "data/run/report.html").read_text()
    with (library / "settings.py").open("a") as file:
        file.write("# edited")
    assert repro(workspace, "ingest", **installed) == {"prepare@demo", "ingest"}


def test_a_users_file_in_an_output_stops_the_run_before_dvc_deletes_it(workspace):
    shutil.rmtree(workspace / RECORDS)  # as in a workspace that an earlier release has run
    (mine := workspace / "data/demo/mine.json").write_text("[]")
    output = call(workspace, "dvc", "repro", check=False)
    assert "would be replaced" in output
    assert (stages_run(output), mine.read_text()) == (set(), "[]")
    mine.unlink()
    assert repro(workspace) == set()


def test_new_weights_under_the_same_name_are_scored_again(workspace, idefics3):
    model = shutil.copytree(idefics3, workspace.parent / "model")
    edit(workspace, {"model.name": str(model)})
    assert repro(workspace, "score") == {"score"}
    (model / "model.safetensors").touch()
    assert repro(workspace, "score") == set()
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert repro(workspace, "score") == {"score"}
    assert metrics(workspace, "score")["from_cache"] == 0


def test_own_data_without_git_follows_its_files_and_images(tmp_path, images):
    data = [write_json(tmp_path / "one.json", MIXED[:2]), write_json(tmp_path / "two.json", MIXED[2:])]
    workspace = tmp_path / "work"
    settings = {"prepare": {}, "ingest.data": list(map(str, data)), "ingest.images": str(images)}
    visgain.init(workspace, settings=settings | {"model.name": str(images)})
    assert repro(workspace, "ingest") == {"ingest"}
    assert repro(workspace, "ingest") == set()
    picture(9).save(images / "a.png")
    assert repro(workspace, "ingest") == {"ingest"}
    write_json(data[1], MIXED[3:])
    assert repro(workspace, "ingest") == {"ingest"}
    assert metrics(workspace, "ingest")["records"] == len(MIXED) - 1


def test_the_files_of_a_removed_arm_stay_out_of_the_report(workspace):
    for kind in ("selections", "masks", "answers"):
        shutil.copy(workspace / f"data/run/{kind}/vig.parquet", workspace / f"data/run/{kind}/bygone.parquet")
    assert repro(workspace) == {"grade", "report"}
    assert "bygone" not in (workspace / "data/run/report.html").read_text()


def test_a_bad_setting_stops_the_run_before_any_work(workspace):
    edit(workspace, {"train.epocs": 2})
    output = call(workspace, "dvc", "repro", check=False)
    assert "train.epocs: no such setting" in output
    assert "Traceback" not in output
    assert stages_run(output) == set()


def test_an_upgrade_renews_the_pipeline_and_loses_nothing(workspace):
    (workspace / "stages" / "score.py").write_text("# edited")
    (workspace / "stages" / "mine.py").write_text("# mine")
    (workspace / "flows" / "serve.py").unlink()
    assert "visgain init --upgrade" in call(workspace, "visgain", "ui", check=False)
    call(workspace, "visgain", "init", "--upgrade", ".")
    [archive] = workspace.glob("before-upgrade-*.tar")
    with tarfile.open(archive) as tar:
        assert tar.extractfile("stages/score.py").read() == b"# edited"
    assert call(workspace, "git", "status", "--short").split() == ["??", archive.name, "??", "stages/mine.py"]
    assert repro(workspace) == set()


def test_an_edit_to_params_during_a_stage_is_not_recorded_as_its_input(workspace):
    stage = workspace / "stages" / "grade.py"
    stage.write_text(
        "from visgain.stage import PARAMS, run_stage\n"
        "run_stage(lambda *_: {'n': PARAMS.write_text(PARAMS.read_text().replace('resamples: ', 'resamples: 1'))})"
    )
    assert "changed in params.yaml while it ran" in call(workspace, "dvc", "repro", "grade", check=False)


def test_each_stage_depends_on_all_the_subject_code_that_it_imports(workspace):
    """The modules at the top of the package count through library.json."""
    swap = {"question": "?", "answer": "!", "images": {}}
    analyse = {"attention": {"a": {}}, "distribution": {"a": {}}, "faith": {"a": {}}, "swap": {"a": swap}}
    edit(workspace, {"download.docvqa": "hub", "align.a": {}, "decode.a": {"arm": "vig"}, "analyse": analyse})
    edit(workspace, {"tune.scorer": {}})
    stages = read_stages(workspace)
    del stages["watch"]
    for stage in stages.values():
        files = [Path(dep) for dep in stage.deps if dep.startswith("stages/")]
        for file in files:
            modules = re.findall(r"from (visgain\.\w+\.[\w.]+) import", (workspace / file).read_text())
            files += {Path(module.replace(".", "/") + ".py") for module in modules} - set(files)
        assert len(files) > 1
        assert "data/watched/library.json" in stage.deps
        imported = re.findall(r"from visgain\.(\w+) import", "".join((workspace / file).read_text() for file in files))
        assert not {f"{name}.py" for name in imported} & set(INTERFACE_MODULES)
        assert [file for file in files if not any(map(file.is_relative_to, stage.deps))] == [], stage.name


def test_a_tuned_scorer_is_the_arm_full_and_the_arms_still_start_from_the_model(workspace, idefics3, tmp_path):
    run = Run(workspace / RUN.root)
    untuned_scores = run.scores.read_bytes()
    edit(workspace, {"tune.scorer": {}})
    assert repro(workspace, "score") == {"tune@scorer", "score"}
    assert read_facts(run.scores)["settings"]["model"]["name"] == str(idefics3.resolve())

    schedule = {"train.batch_size": 4, "train.learning_rate": 5e-5}
    copy = shutil.copytree(run.root, tmp_path / "run")
    full = visgain.train(copy, arm="full", settings=schedule)["path"]
    demo = workspace / "data" / "demo"
    visgain.score(demo / "records.json", demo / "images", copy, model=full)
    assert_same_scores(run, Run(copy))
    assert run.scores.read_bytes() != untuned_scores

    edit(workspace, {"tune": {}})
    repro(workspace, "score")
    assert run.scores.read_bytes() == untuned_scores


def test_a_params_file_without_the_optional_sections_changes_nothing(workspace):
    params = YAML().load(workspace / "params.yaml")
    YAML().dump(
        {name: params[name] for name in params if name not in ("align", "tune", "decode", "analyse")},
        workspace / "params.yaml",
    )
    assert repro(workspace) == set()


def test_init_writes_the_coco_recipe_and_never_overwrites(tmp_path, images):
    visgain.init(tmp_path / "coco", recipe="coco", source=images, settings={"prepare.coco.eval_images": 2})
    settings = load_settings(tmp_path / "coco" / "params.yaml")
    assert (settings.prepare["coco"].source, settings.ingest.images) == (images, images)
    assert set(read_stages(tmp_path / "coco")["ingest"].upstream) == {"watch", "prepare@coco"}
    assert "# null for beside the data" in (tmp_path / "coco" / "params.yaml").read_text()
    assert "analytics = false" in (tmp_path / "coco" / ".dvc" / "config").read_text().lower()
    with pytest.raises(visgain.VisgainError, match="already exists"):
        visgain.init(tmp_path / "coco")


def test_a_workspace_within_a_git_repository_uses_it(tmp_path):
    call(tmp_path, "git", "init", "--quiet")
    (tmp_path / ".gitignore").write_text("/ignored\n")
    for name in ("tracked", "ignored"):
        visgain.init(tmp_path / name)
        assert ("no_scm" in (tmp_path / name / ".dvc" / "config").read_text()) == (name == "ignored")


def test_an_init_that_fails_can_be_tried_again(tmp_path):
    (tmp_path / ".gitignore").mkdir()
    with pytest.raises(IsADirectoryError):
        visgain.init(tmp_path)
    (tmp_path / ".gitignore").rmdir()
    visgain.init(tmp_path)
    assert "report" in read_stages(tmp_path)
