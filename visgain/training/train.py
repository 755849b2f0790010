"""Tune the projector and the language model on an arm's masks, and save a model that `from_pretrained` loads."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from accelerate.utils import set_seed

from visgain.data.shards import Shards
from visgain.errors import OutputConflict
from visgain.loops import progress
from visgain.models.features import Features
from visgain.models.lacing import add_soft_image, switch_on_dual_attention
from visgain.models.loading import load_stock, load_vlm, pick_device
from visgain.models.vlm import Vlm
from visgain.outputs import write_output
from visgain.ownership import read_own_json
from visgain.processes import rank_and_count
from visgain.run import TRAINING_LOG, Run
from visgain.selection.kept import Kept
from visgain.selection.lessons import Lessons
from visgain.selection.masks import current_facts
from visgain.settings import OWN_TO_A_MODEL, TUNED_SCORER, Arm, Settings, TrainSettings
from visgain.storage import FORMAT, code_fingerprint, fingerprint
from visgain.training.all_records import AllRecords
from visgain.training.captions import Captions
from visgain.training.checkpoints import Checkpoints, checkpoint_folder
from visgain.training.course import Course
from visgain.training.examples import Examples
from visgain.training.launch import launch
from visgain.training.ranks import Ranks
from visgain.training.saving import save_model, save_trained_images
from visgain.training.steps import Tuner
from visgain.training.weights import tuned, unfreeze, whole, widen

OnLoss = Callable[[float], object]  # called after each step, on the first rank
# These change memory and time but not the result, so a training may go on with others.
ONLY_MEANS = {
    "checkpoint_minutes",
    "compile",
    "micro_batch_size",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "processes",
    "parallel",
}


def train_arm(
    run: Run,
    name: str,
    settings: Settings,
    on_loss: OnLoss = lambda _: None,
    out: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    arm = Arm(**current_facts(run, name)["arm"])
    lacing = {"dual_attention": arm.lacing, "soft_image": arm.lacing}
    course = Course(run=run.root, arm=name, out=out or run.model(name), overwrite=overwrite, seed=arm.seed, **lacing)
    return train_course(course, settings, on_loss)


def tune_scorer(run: Run, settings: Settings, on_loss: OnLoss) -> dict[str, Any]:
    """Train `model` on all records with the schedule of `train`, even where the arms start from `train.model`."""
    schedule = settings.train.model_copy(update=dict.fromkeys(["model", *OWN_TO_A_MODEL]))
    course = Course(run=run.root, arm=None, out=TUNED_SCORER, seed=settings.tune["scorer"].seed)
    return train_course(course, settings.model_copy(update={"train": schedule}), on_loss)


def train_course(course: Course, settings: Settings, on_loss: OnLoss) -> dict[str, Any]:
    run, device, max_rejected = Run(course.run), pick_device(settings.base_model)[0], settings.ingest.max_rejected
    if settings.train.processes > rank_and_count()[1] == 1:
        return launch(course, settings, device, on_loss)
    ranks, vlm = Ranks(device), load_vlm(settings.base_model)
    features = Features(vlm, settings.score.feature_budget_gb, ranks.count)
    with ranks.first_before_the_rest():
        unselected = Captions if course.is_alignment else AllRecords
        lessons = Kept(run, course.arm, vlm, max_rejected) if course.arm else unselected(run, vlm, max_rejected)
    adapted = prepare_model(vlm, course, settings.train)
    key = training_key(vlm, course, lessons, settings.train)
    check_model_output(course, key)
    with (
        checkpoint_folder(key, str(course.out.absolute()), ranks) as folder,
        write_output(course.out, may_replace_model=True) if ranks.is_first else nullcontext() as draft,
    ):
        check_model_output(course, key)  # another training may have finished before the lock was taken
        examples = Examples(lessons, features, Shards(run.images).image, course.seed if course.soft_image else None)
        tuner = Tuner(vlm, examples, settings.train, course.seed, ranks)
        checkpoints = Checkpoints(folder, settings.train.checkpoint_minutes, tuner)
        checkpoints.check_disk_space(draft and draft.parent)
        take_steps(tuner, checkpoints, on_loss)
        features.flush()
        lessons.add_seen(ranks.gather(lessons.seen()))
        tuner.optimizer.zero_grad()  # saving needs the room
        tuner.optimizer.state.clear()
        if tuner.is_sharded:
            vlm, adapted = gathered(tuner, course, settings, adapted)
        if draft:
            log = {"key": key, "base": vlm.fingerprint, **lessons.lineage(), "settings": settings.train.model_dump()}
            draft.mkdir()
            save_trained_images(lessons, settings.base_model, draft)
            save_model(vlm, adapted, draft, {"format": FORMAT, **log, "loss": tuner.losses})
    counts = {"records": len(examples), **lessons.counts(), "steps": len(tuner.steps)}
    encoded = sum(ranks.gather(features.encoded))
    if ranks.is_first and course.is_alignment:  # nothing else takes cropped images, and they would use up the budget
        features.entry.delete()
    return {**counts, "mean_loss": fmean(tuner.losses), "images_encoded": encoded, "loss": tuner.losses}


def check_model_output(course: Course, key: str) -> None:
    log = read_own_json(course.out / TRAINING_LOG)
    if log and log.get("key") != key and not course.overwrite:
        raise OutputConflict(
            f"{course.out} already holds the model of a different training: name another directory with --out, or "
            "replace it with --overwrite"
        )


def prepare_model(vlm: Vlm, course: Course, settings: TrainSettings) -> Any:
    """Returns what `unfreeze` does."""
    set_seed(course.seed)  # before LoRA and the soft image draw their first weights
    if course.dual_attention:
        switch_on_dual_attention(vlm)
    if course.soft_image:
        add_soft_image(vlm)
    return unfreeze(vlm, settings)


def training_key(vlm: Vlm, course: Course, lessons: Lessons, settings: TrainSettings) -> str:
    """Of all that decides the result. The weights' own fingerprint stands for the model's name."""
    code = code_fingerprint("training/*.py", "selection/*.py"), torch.__version__, transformers.__version__
    chosen = settings.model_dump(exclude={"model", "revision", *ONLY_MEANS})
    taught = lessons.made_from(), course.model_dump(exclude={"run", "arm", "out", "overwrite"})
    return fingerprint(vlm.fingerprint, vlm.device.type, taught, chosen, code)


def take_steps(tuner: Tuner, checkpoints: Checkpoints, on_loss: OnLoss) -> None:
    checkpoints.resume()
    if not tuner.ranks.is_first:
        for _ in tuner.run():
            checkpoints.after_step()
        return
    if tuner.losses:
        print(f"Going on from step {len(tuner.losses):,}", file=sys.stderr)
    for loss in tuner.losses:
        on_loss(loss)
    with progress(None, "train", "steps", len(tuner.steps), done=len(tuner.losses)) as bar:
        for loss in tuner.run():
            bar.set_postfix(loss=loss, refresh=False)
            bar.update()
            on_loss(loss)
            checkpoints.after_step()


@torch.no_grad()
def gathered(tuner: Tuner, course: Course, settings: Settings, adapted: Any) -> tuple[Vlm, Any]:
    """On the first rank, a fresh model in main memory with the weights that the ranks have shared among them."""
    vlm = tuner.vlm
    if tuner.ranks.is_first:
        dtype = str(vlm.dtype).removeprefix("torch.")
        vlm = load_stock(settings.base_model.model_copy(update={"device": "cpu", "dtype": dtype}))
        adapted = prepare_model(vlm, course, settings.train)
        widen(vlm.model)
    fresh = tuned(vlm.model)
    for name, weight in tuner.weights.items():
        value = whole(weight)
        if tuner.ranks.is_first:
            fresh[name].copy_(value)
    return vlm, adapted
