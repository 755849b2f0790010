"""Rows of benchmark and answer files, from each format in which they are distributed."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import polars as pl
import pyarrow
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from visgain.data.containers import parquet_rows
from visgain.data.reading import MAX_RECORD_CHARACTERS, open_text, read_entries, read_text
from visgain.errors import BadRecord, VisgainError, reachable, some_of


def plain_id(text: str) -> str:
    """A table with one empty cell is saved with 7 as 7.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", text.strip())


def image_cell(value: Any) -> Any:
    return value.get("bytes") or value.get("path") if isinstance(value, dict) else value


Id = Annotated[str, Field(min_length=1), AfterValidator(plain_id)]
Picture = Annotated[str | bytes | None, BeforeValidator(image_cell)]
Label = Annotated[str, AfterValidator(lambda text: text.strip().lower())]


class Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    def truth(self) -> dict[str, Any]:
        return self.model_dump(exclude={"id", "image"})


def named(*names: str, **options: Any) -> Any:
    """A field that goes by other names in other releases of a benchmark. The first that a row has is taken."""
    return Field(validation_alias=AliasChoices(*names), **options)


def read_rows[Model: Row](paths: Iterable[Path], model: type[Model]) -> Iterator[Model]:
    for path in paths:
        yield from validate_rows(raw_rows(path), model, path)


def validate_rows[Model: Row](rows: Iterable[Any], model: type[Model], path: Path) -> Iterator[Model]:
    for number, row in enumerate(rows, 1):
        try:
            yield model.model_validate(row)
        except ValidationError as error:
            raise VisgainError(f"{path}, row {number}: {describe_fault(error.errors()[0], model)}") from None


def describe_fault(fault: Any, model: type[Row]) -> str:
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] != "missing" or len(fault["loc"]) > 1:
        return f"{where or 'not a record'}: {fault['msg'].removeprefix('Value error, ')}"
    aliases = (getattr(field.validation_alias, "choices", []) for field in model.model_fields.values())
    names = next((choices for choices in aliases if choices[:1] == [where]), [where])
    return f"it has no {' or '.join(map(repr, names))}, only {some_of(fault['input'])}"


def raw_rows(path: Path) -> Iterator[Any]:
    if not reachable(path).is_file():
        raise VisgainError(f"{path} does not exist, or is not a file")
    readers = {".parquet": parquet_rows, ".tsv": text_table_rows, ".csv": text_table_rows, ".xlsx": workbook_rows}
    try:
        yield from readers.get(path.suffix.lower(), json_rows)(path)
    except UnicodeDecodeError:
        raise VisgainError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError, csv.Error, pyarrow.ArrowException) as error:
        raise VisgainError(f"{path} can't be read: {error}") from None


def workbook_rows(path: Path) -> Iterator[Any]:
    import fastexcel

    try:
        yield from pl.read_excel(path.read_bytes(), infer_schema_length=0).fill_null("").iter_rows(named=True)
    except (fastexcel.FastExcelError, pl.exceptions.PolarsError) as error:
        raise ValueError(error) from None


def text_table_rows(path: Path) -> Iterator[Any]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)  # cells hold whole images
    with open_text(path) as file:
        reader = csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", strict=True)
        lines = (cells for cells in reader if any(map(str.strip, cells)))
        headings = [heading.strip() for heading in next(lines, [])]
        if repeated := repeats(filter(None, headings)):
            raise ValueError(f"it has more than one column named {some_of(repeated)}")
        for cells in lines:
            if len(cells) != len(headings):
                raise ValueError(f"line {reader.line_num} has {len(cells)} cells, and the heading {len(headings)}")
            yield dict(zip(headings, cells, strict=True))


def json_rows(path: Path) -> Iterator[Any]:
    """From an array, JSON Lines, or one object: a wrapper around the rows, or a mapping from ids."""
    text = read_text(path).strip()
    if text.startswith("{"):
        value, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode(text)
        if end == len(text):
            yield from object_rows(value)
            return
    for entry in read_entries(path):
        if isinstance(entry, BadRecord):
            raise ValueError(entry)
        yield entry


def object_rows(value: dict[str, Any]) -> Iterable[Any]:
    for wrapper in ("data", "annotations", "imgToEval"):
        if isinstance(rows := value.get(wrapper), list | dict):
            return rows.values() if isinstance(rows, dict) else rows
    if value.keys() & {"question_id", "questionId", "image_id", "image", "idx", "question"}:  # JSON Lines of one line
        return [value]
    return ({"id": key, **(item if isinstance(item, dict) else {"value": item})} for key, item in value.items())


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := repeats(key for key, _ in pairs):
        raise ValueError(f"it repeats {some_of(repeated)}")
    return dict(pairs)


def repeats(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
