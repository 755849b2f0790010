"""What each of `visgain init`'s recipes changes in the demo's params.yaml."""

from pathlib import Path
from typing import Any, get_args

from visgain.errors import VisgainError, reachable
from visgain.settings import RecipeName, read_yaml

SOURCE = "SOURCE"  # in a recipe's file, a path that starts with this lies in the user's folder


def recipe_changes(recipe: RecipeName, source: str | Path | None) -> list[dict[str, Any]]:
    """In the order in which they apply."""
    if recipe not in get_args(RecipeName):
        raise VisgainError(f"there is no recipe {recipe!r}, only {', '.join(get_args(RecipeName))}")
    changes = [] if recipe == "demo" else read_recipe(recipe)
    if (SOURCE in str(changes)) != (source is not None):
        fault = "needs --source, the folder of its data" if source is None else "makes its own data: omit --source"
        raise VisgainError(f"the recipe {recipe} {fault}")
    if source is None:
        return changes
    if not reachable(folder := Path(source).expanduser().resolve()).is_dir():
        raise VisgainError(f"the folder {source} does not exist")
    return [placed(each, folder) for each in changes]


def read_recipe(name: str) -> list[dict[str, Any]]:
    changes = read_yaml(Path(__file__).with_name(f"{name}.yaml"), f"the recipe {name}")
    return [*(read_recipe(changes.pop("extends")) if "extends" in changes else []), changes]


def placed(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: placed(item, folder) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(SOURCE):
        return str(folder / Path(value).relative_to(SOURCE))
    return value
