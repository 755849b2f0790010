from typing import cast

from visgain.folders import path_fingerprint
from visgain.layout import PREPARED
from visgain.recipes.biased_scenes import make_scenes
from visgain.recipes.coco import make_coco
from visgain.recipes.demo import make_demo
from visgain.settings import DataRecipe, Settings
from visgain.stage import DATA, run_stage
from visgain.storage import replacing, write_json

RECIPES = {"demo": make_demo, "coco": make_coco, "scenes": make_scenes}


def prepare(settings: Settings, recipe: str) -> dict[str, int]:
    with replacing(DATA / recipe) as draft:
        counts = RECIPES[recipe](draft, settings.prepare[cast(DataRecipe, recipe)])
    write_json(PREPARED / f"{recipe}.json", path_fingerprint(DATA / recipe, by_contents=True))
    return counts


run_stage(prepare)
