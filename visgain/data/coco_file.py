"""The parts of one COCO-format annotation file that visgain uses."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from visgain.data.reading import open_text
from visgain.errors import VisgainError


class Entry(BaseModel):
    # Exporters write ids as numbers or as text, sometimes both in one file.
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)


class ImageEntry(Entry):
    id: str
    file_name: str = Field(min_length=1)
    width: int = 0
    height: int = 0


class Category(Entry):
    id: str
    name: str = Field(min_length=1)


class Annotation(Entry):
    image_id: str
    category_id: str = ""
    bbox: tuple[float, float, float, float] | None = None
    iscrowd: bool = False
    caption: str | None = None


class AnnotationFile(Entry):
    images: list[ImageEntry] = []
    categories: list[Category] = []
    annotations: list[Annotation] = []


def read_annotation_file(path: Path) -> AnnotationFile:
    """A file that holds a list, such as a large file of training records, is passed over unread."""
    try:
        with open_text(path) as file:
            start = file.read(4096)
            is_list = start.lstrip().startswith("[")
            return AnnotationFile() if is_list else AnnotationFile.model_validate_json(start + file.read())
    except UnicodeDecodeError:
        raise VisgainError(f"{path} is not UTF-8 text") from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the file"
        raise VisgainError(f"{path} is not in COCO's format: {where}: {fault['msg']}") from None
