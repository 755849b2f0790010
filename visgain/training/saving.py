"""Write the files of a trained model."""

from pathlib import Path
from typing import Any

import polars as pl
from transformers import GenerationConfig

from visgain.models.image_options import TRAINED_OPTIONS
from visgain.models.lacing import save_weights
from visgain.models.vlm import Vlm
from visgain.ownership import list_contents
from visgain.run import TRAINED_IMAGES, TRAINING_LOG
from visgain.selection.lessons import Lessons
from visgain.settings import ModelSettings
from visgain.storage import write_json
from visgain.tables import scan_table, write_table


def save_model(vlm: Vlm, adapted: Any, directory: Path, log: dict[str, Any]) -> None:
    if adapted is not None:
        adapted.merge_and_unload()
    vlm.model.to(vlm.dtype)
    setattr(vlm.model.config, TRAINED_OPTIONS, vlm.image_options)
    # save_pretrained refuses values that from_pretrained accepts, such as a temperature without do_sample.
    generation_config, vlm.model.generation_config = vlm.model.generation_config, GenerationConfig()
    save_weights(vlm, directory)
    generation_config.eos_token_id = vlm.stop_token_ids
    generation_config.to_json_file(directory / "generation_config.json")
    vlm.processor.save_pretrained(directory)
    file_names = sorted(path.relative_to(directory).as_posix() for path in list_contents(directory))
    write_json(directory / TRAINING_LOG, log | {"files": file_names})


def save_trained_images(lessons: Lessons, base_model: ModelSettings, directory: Path) -> None:
    """The digests of the images in `lessons`, and of those that visgain has trained `base_model` on."""
    trained = lessons.table.filter(~pl.col("position").is_in(list(lessons.skipped)))
    tables = [trained.select(key=pl.col("images").explode()).drop_nulls()]
    if (inherited := Path(base_model.absolute_name, TRAINED_IMAGES)).is_file():
        tables.append(scan_table(inherited))
    write_table(pl.concat(tables).unique().sort("key"), directory / TRAINED_IMAGES)
