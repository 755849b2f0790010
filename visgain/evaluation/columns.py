"""Find the column of an answers file that holds the predictions. In many files `answer` holds the labels."""

from pathlib import Path
from typing import Any

from visgain.errors import VisgainError, some_of

# Names that no tool gives to labels or questions.
PREDICTION_COLUMNS = (
    *("prediction", "pred", "pred_answer", "predicted_answer", "model_answer", "model_output", "model_response"),
    *("response", "generated_text", "generation"),
)
LABEL_COLUMNS = {"label", "gt", "gt_answer", "gt_answers", "ground_truth", "target", "answers"}
METADATA_COLUMNS = {
    *("id", "index", "question_id", "questionId", "question", "prompt", "input", "image", "image_id", "image_path"),
    *("category", "split", "answer_id", "model", "model_id", "metadata"),
}


def find_prediction_column(rows: list[dict[str, Any]], format_columns: tuple[str, ...], path: Path) -> str | None:
    """`format_columns` are the names in the benchmark's own formats, in order of preference."""
    columns = {name for row in rows for name in row}
    if named := [name for name in PREDICTION_COLUMNS if name in columns]:
        filled = [name for name in named if any(row.get(name) not in (None, "") for row in rows)] or named
        if any(row.get(name) != row.get(filled[0]) for row in rows for name in filled):
            raise VisgainError(f"{path} has predictions in several columns, {some_of(filled)}: keep one")
        return filled[0]
    candidates = [name for name in format_columns if name in columns]
    if {"answer", "text"} <= set(candidates):  # `text` is the question in POPE's data, and the prediction in LLaVA's
        has_questions = all(is_question(row.get("text"), row) for row in rows)
        return "answer" if has_questions else "text"
    return next(iter(candidates), None)


def is_question(text: Any, row: dict[str, Any]) -> bool:
    question = row.get("question") or row.get("prompt")
    return isinstance(text, str) and (text.strip() == str(question).strip() if question else "?" in text)


def list_unknown_columns(rows: list[dict[str, Any]], prediction_column: str | None) -> list[str] | None:
    """Return the columns that could hold the predictions instead, or None if `prediction_column` can't be labels."""
    columns = {name for row in rows for name, value in row.items() if isinstance(value, str | list)}
    if prediction_column != "answer" or columns & LABEL_COLUMNS:
        return None
    return sorted(columns - METADATA_COLUMNS - {"answer", "text"})
