"""The paper's first stage: a model whose projector is trained, and which has had no instruction tuning."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from visgain.aligning.assembly import assemble
from visgain.cache import scratch_folder
from visgain.data.examine import try_first_image
from visgain.data.ingest import ingest_in_place
from visgain.models.image_options import TRAINED_OPTIONS
from visgain.models.loading import pick_device
from visgain.outputs import write_output
from visgain.run import Run
from visgain.settings import AlignSettings, ModelSettings, Schedule, Settings, TrainSettings
from visgain.storage import FORMAT, write_json
from visgain.training.course import Course
from visgain.training.train import train_course

NOTE = "alignment.json"
CROPPED = {"do_pad": False}  # LLaVA pads only in its second stage


def align_model(
    name: str, settings: Settings, out: Path, on_loss: Callable[[float], object] = lambda _: None
) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    own, dtype, done = settings.align[name], pick_device(settings.model)[1], {}
    if captions := own.captions:
        try_first_image(captions := captions.model_copy(update={"max_rejected": settings.ingest.max_rejected}))
    with write_output(out) as draft, scratch_folder() as scratch:
        if captions:
            run, untrained = Run(scratch / "run"), scratch / "model"
            processor = assemble(own, dtype, untrained)
            counts = ingest_in_place(run, captions)
            course = Course(
                run=run.root, arm=None, is_alignment=True, out=draft, seed=own.seed, dual_attention=own.dual_attention
            )
            done = train_course(course, for_training(settings, own, untrained), on_loss)
            done["rejected"] = counts["rejected"]
            processor.save_pretrained(draft)
            config = json.loads((draft / "config.json").read_bytes())
            del config[TRAINED_OPTIONS]  # CROPPED holds for this stage alone
            write_json(draft / "config.json", config)
        else:
            assemble(own, dtype, draft)
        write_json(draft / NOTE, {"format": FORMAT, "settings": own.model_dump(mode="json")})
    return done


def for_training(settings: Settings, own: AlignSettings, untrained: Path) -> Settings:
    machine = settings.model.model_dump(include={"device", "dtype"})
    return Settings(
        model=ModelSettings(name=str(untrained), image_options=CROPPED, **machine),
        ingest=settings.ingest,
        score=settings.score,
        train=TrainSettings(method="projector", **own.model_dump(include=set(Schedule.model_fields))),
    )
