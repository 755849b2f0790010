"""Captions as LLaVA's first stage has them: the image, the caption and a line break, with no question or template."""

from collections.abc import Callable
from typing import Any

import numpy as np

from visgain.errors import BadRecord
from visgain.models.chat import Tokens
from visgain.models.forward import Row
from visgain.models.views import View, input_ids
from visgain.training.all_records import AllRecords


class Captions(AllRecords):
    def tokenized(self, record: dict[str, Any], view_of: Callable[[str], View]) -> Row:
        answers, model = [turn for turn in record["turns"] if turn["role"] == "assistant"], self.model
        if (len(record["images"]), len(answers)) != (1, 1):
            raise BadRecord(f"not a caption: it has {len(record['images'])} images and {len(answers)} answers")
        model.chat.check_text(answers)
        text, views = f"{model.processor.image_token}{answers[0]['text']}\n", [view_of(record["images"][0])]
        ids = input_ids(model, text, views)
        if len(ids) > model.max_length:
            self.cut.add(record["position"])
        places = np.arange(np.flatnonzero(ids == model.chat.image_token_id)[-1] + 1, min(len(ids), model.max_length))
        if not len(places):
            raise BadRecord(f"too long: its image fills the limit of {model.max_length} tokens")
        return Row(Tokens(text, 1, ids, *[places] * 5), views, places)
