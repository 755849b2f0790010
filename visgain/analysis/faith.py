"""Blind faith in text, by arm, from the benchmark's grades."""

import json
from typing import Any

from visgain.analysis.charts import draw_faith, save_analysis
from visgain.run import Run
from visgain.settings import Settings


def analyse_faith(run: Run, name: str, settings: Settings) -> dict[str, Any]:
    graded = json.loads(run.grades.read_bytes())["arms"]
    by_arm = {arm: graded[arm]["blind-faith"]["metrics"] for arm in settings.analyse.faith[name].arms or graded}
    save_analysis(run, "faith", name, by_arm, draw_faith)
    return {arm: {"ratio": metrics["ratio"]["value"]} for arm, metrics in by_arm.items()}
