"""What one training is to do, in a form that can be handed to its ranks."""

from pathlib import Path

from pydantic import BaseModel


class Course(BaseModel):
    run: Path
    arm: str | None  # None trains on every record of the run
    is_alignment: bool = False  # each record is then a caption
    out: Path
    overwrite: bool = False
    seed: int
    dual_attention: bool = False
    soft_image: bool = False
