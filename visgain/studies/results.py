"""A study's figures, from the answers of its runs."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from visgain.cache import scratch_folder
from visgain.evaluation.counts import ratio
from visgain.evaluation.grade import Graded, check_paired, grade_generated
from visgain.layout import PARAMS, RUN, STUDY
from visgain.ownership import check_replaceable
from visgain.run import Run
from visgain.settings import load_settings
from visgain.storage import FORMAT, replacing, write_json
from visgain.studies.plan import Replicate, comparisons
from visgain.studies.pooling import pooled
from visgain.studies.tables import study_markdown

ABOUT_A_BENCHMARK = "title", "headline", "decimals", "questions", "images"
BySeed = dict[str, list[Graded]]  # for each benchmark


def write_study(root: Path, replicates: list[Replicate]) -> str:
    """Returns the tables."""
    study = load_settings(root / PARAMS).study
    graded: dict[str, BySeed] = defaultdict(lambda: defaultdict(list))
    selections, planted = defaultdict(list), defaultdict(list)
    for each in replicates:
        run, settings = Run(each.variant.root / RUN.root), each.variant.settings
        assets = settings.grade.assets and each.variant.root / settings.grade.assets.expanduser()
        grading = settings.grade.model_copy(update={"assets": assets})
        for arm, label in each.labels.items():
            for name in settings.questions:
                with scratch_folder() as scratch:  # grades.json has intervals, but pooling needs their draws
                    own = grade_generated(name, run.questions(name), run.answers(arm), scratch, grading)
                graded[label][name].append(own)
        for arm in settings.run_arms:
            selections[each.labels[arm]].append(json.loads(run.training_log(arm).read_bytes())["selection"])
        for name in settings.analyse.planted:
            found = json.loads(run.analysis("planted", name).with_suffix(".json").read_bytes())["planted"]
            planted[f"{each.condition}/{name}"].append(found)
    figures = {
        "format": FORMAT,
        "seeds": study.seeds,
        "runs": [
            {"condition": each.condition, "seed": each.seed, "folder": str(each.variant.root.relative_to(root))}
            for each in replicates
        ],
        "benchmarks": {
            name: {key: own[0].result[key] for key in ABOUT_A_BENCHMARK}
            for by_seed in graded.values()
            for name, own in by_seed.items()
        },
        "selections": selections,
        "arms": {label: {name: levels(own) for name, own in by_seed.items()} for label, by_seed in graded.items()},
        "differences": {
            f"{label} - {reference}": {
                name: changes(own, graded[reference][name]) for name, own in graded[label].items()
            }
            for label, reference in comparisons(replicates, study.pairs)
        },
        "planted": planted,
    }
    check_replaceable(root / STUDY)
    with replacing(root / STUDY) as draft:
        write_json(draft / "results.json", figures)
        (draft / "results.md").write_text(tables := study_markdown(figures), encoding="utf-8")
    return tables


def levels(by_seed: list[Graded]) -> dict[str, Any]:
    return {metric: pooled([own.draws[metric] for own in by_seed]) for metric in by_seed[0].result["headline"]}


def changes(by_seed: list[Graded], references: list[Graded]) -> dict[str, Any]:
    """Paired by seed and by image. `relative` is in percent of the reference's mean."""
    pairs = list(zip(by_seed, references, strict=True))
    for own, reference in pairs:
        check_paired(own, reference)
    found = {}
    for metric in by_seed[0].result["headline"]:
        gaps = [own.draws[metric] - reference.draws[metric] for own, reference in pairs]
        level = np.mean([reference.draws[metric] for reference in references], 0)
        found[metric] = pooled(gaps) | {"relative": pooled([100 * ratio(gap, level, np.nan) for gap in gaps])}
    return found
