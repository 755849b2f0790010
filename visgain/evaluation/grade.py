"""Grade answers that exist. This never generates, and needs torch only for the offline judge."""

from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from visgain.errors import NotGraded, VisgainError, reachable
from visgain.evaluation.answers import AnswerFile, export_answers, join_answers, read_answer_file
from visgain.evaluation.benchmark import Answer, Benchmark, Question, load_benchmark
from visgain.evaluation.counts import Metrics, resample, with_interval
from visgain.evaluation.grading import Grading
from visgain.evaluation.judge import Judge
from visgain.evaluation.questions import data_hash, stored_questions
from visgain.ownership import check_replaceable
from visgain.run import QuestionFolder, Run
from visgain.settings import GradeSettings, Settings
from visgain.storage import FORMAT, fingerprint, replacing, write_json, write_json_lines


@dataclass
class Graded:
    result: dict[str, Any]
    draws: Metrics = field(default_factory=dict)
    judge_log: list[dict[str, Any]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        name = self.result["benchmark"]
        check_result_files(name, folder)
        (folder / f"{name}.judge.jsonl").unlink(missing_ok=True)
        write_json(folder / f"{name}.result.json", self.result)
        if self.judge_log:
            write_json_lines(folder / f"{name}.judge.jsonl", self.judge_log)


def check_result_files(name: str, directory: Path) -> None:
    check_replaceable(directory / f"{name}.result.json", directory / f"{name}.judge.jsonl")


def choose_protocol(name: str, settings: GradeSettings) -> str:
    benchmark = load_benchmark(name)
    default = (not Judge(settings.judge).url and benchmark.without_judge) or next(iter(benchmark.protocols))
    protocol = settings.protocols.get(name, default)
    if protocol not in benchmark.protocols:
        raise VisgainError(f"{name} has no protocol {protocol!r}: it has {', '.join(benchmark.protocols)}")
    if settings.assets and not reachable(settings.assets.expanduser()).exists():
        raise VisgainError(f"the assets {settings.assets} do not exist")
    return protocol


def grade_answers(name: str, questions: list[Question], files: list[AnswerFile], settings: GradeSettings) -> Graded:
    """Where labels or a judge are lacking, the result has no metrics and says why in `not_graded`."""
    benchmark, protocol = load_benchmark(name), choose_protocol(name, settings)
    answers = join_answers(benchmark, questions, files)
    generation = files[0].generation if len(files) == 1 else {}
    result = {
        "format": FORMAT,
        "benchmark": name,
        "title": benchmark.title,
        "protocol": protocol,
        "method": benchmark.protocols[protocol],
        "data_hash": data_hash(questions),
        "questions": len(questions),
        "images": len({question.group for question in questions}),
        **{key: generation.get(key) for key in ("model", "decoding", "images_hash", "images_trained_on")},
        "hit_limit": len(generation["hit_limit"]) if generation else None,
        "decimals": benchmark.decimals,
    }
    try:
        graded = grade_runs(benchmark, protocol, answers, settings)
    except NotGraded as reason:
        return Graded(result | {"not_graded": str(reason), "headline": {}, "metrics": {}})
    graded.result = result | graded.result
    return graded


def grade_runs(benchmark: Benchmark, protocol: str, answers: list[Answer], settings: GradeSettings) -> Graded:
    groups = [answer.question.group for answer in answers]
    log: list[dict[str, Any]] = []
    runs, unparsed = [], 0
    for run in range(settings.judge.runs):
        grading = Grading(protocol, settings.assets and settings.assets.expanduser(), Judge(settings.judge, run))
        counts = [dict(counted) for counted in benchmark.count(answers, grading)]
        unread = sum(bool(counted.pop("unparsed", False)) for counted in counts)
        if grading.judge.log and 2 * unread > len(answers):  # the official fallbacks would make up the score
            reply = grading.judge.log[-1]["reply"]
            raise VisgainError(
                f"the official parser can't read the judge's verdict on {unread} of {len(answers)} answers, "
                f"so use another judge. Its last reply was {reply[-200:]!r}"
            )
        runs.append(resample(groups, list(counts), benchmark.metrics, settings))
        log, unparsed = log + grading.judge.log, unparsed + unread
        if not log:  # only a judge can differ from run to run
            break
    draws = {metric: np.mean([run[metric] for run in runs], 0) for metric in runs[0]}
    metrics = {metric: with_interval(values) for metric, values in draws.items()}
    for metric in metrics if len(runs) > 1 else ():
        values = [float(run[metric][0]) for run in runs]
        metrics[metric] |= {"runs": values, "std": float(np.std(values))}
    judge = {"host": grading.judge.host, "models": sorted({entry["model"] for entry in log}), "runs": len(runs)}
    sent = ({name: value for name, value in entry["request"].items() if name != "messages"} for entry in log)
    judge["requests"] = list({fingerprint(options): options for options in sent}.values())
    result = {
        "judge": judge if log else None,
        "assets": grading.used,
        "unparsed": unparsed,
        "headline": {metric: label for metric, label in benchmark.headline.items() if metric in metrics},
        "metrics": metrics,
    }
    return Graded(result, draws, log)


def check_paired(graded: Graded, reference: Graded) -> None:
    if graded.result["data_hash"] != reference.result["data_hash"]:
        raise VisgainError("a difference needs answers to the same questions, and these are about other images")


def differences(graded: Graded, reference: Graded) -> dict[str, Any]:
    """Both were resampled with the same draws of images, so the intervals are paired."""
    check_paired(graded, reference)
    shared = [metric for metric in graded.draws if metric in reference.draws]
    return {metric: with_interval(graded.draws[metric] - reference.draws[metric]) for metric in shared}


def grade_generated(name: str, asked: QuestionFolder, generated: Path, out: Path, settings: GradeSettings) -> Graded:
    """Through the official file, so that `visgain grade` gives the same result for it."""
    file = read_answer_file(load_benchmark(name).answers, export_answers(name, asked, generated, out))
    graded = grade_answers(name, stored_questions(asked), [file], settings)
    graded.save(out)
    return graded


def grade_arms(run: Run, settings: Settings) -> dict[str, Any]:
    arms = settings.answerers  # not by listing the folder, which keeps the answers of removed arms
    with replacing(run.graded) as draft:
        graded = {
            arm: {
                name: grade_generated(name, run.questions(name), run.answers(arm), draft / arm, settings.grade)
                for name in settings.questions
            }
            for arm in arms
        }
    results = {arm: {name: each.result for name, each in graded[arm].items()} for arm in arms}
    paired = {
        f"{later} - {earlier}": {name: differences(each, graded[earlier][name]) for name, each in graded[later].items()}
        for earlier, later in combinations(arms, 2)
    }
    decoded = {name: entry.arm for name, entry in settings.decode.items()}
    write_json(run.grades, {"format": FORMAT, "arms": results, "differences": paired, "decoded": decoded})
    return {
        arm: {
            name: {metric: result["metrics"][metric]["value"] for metric in result["headline"]}
            for name, result in results[arm].items()
        }
        for arm in arms
    }
