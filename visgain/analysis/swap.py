"""One answer, scored against images that fit it more and less."""

from functools import partial
from typing import Any

from PIL import ImageOps

from visgain.analysis.charts import draw_swap, save_analysis
from visgain.data.images import decode_image, read_image_file
from visgain.run import Run
from visgain.scoring.explain import explain_answer
from visgain.settings import Settings

THUMBNAIL = 240, 240


def analyse_swap(run: Run, name: str, settings: Settings) -> dict[str, Any]:
    own = settings.analyse.swap[name]
    paths = [path.expanduser() for path in own.images.values()]
    by_image = {
        label: {"vig": each.vig, "pieces": [(piece.text, piece.gain) for piece in each.pieces]}
        for label, each in zip(own.images, explain_answer(paths, own.question, own.answer, settings), strict=True)
    }
    pictures = [ImageOps.contain(decode_image(read_image_file(path).data), THUMBNAIL) for path in paths]
    save_analysis(run, "swap", name, by_image, partial(draw_swap, pictures))
    return {"images": len(by_image)}
