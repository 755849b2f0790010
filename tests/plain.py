"""The plain computation, one record and one pass at a time, with stock transformers and none of visgain's code."""

import re

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor


def load_processor(name, **options):
    """On the Pillow backend."""
    processor = AutoProcessor.from_pretrained(name, **options)
    pillow_class = getattr(transformers, f"{type(processor.image_processor).__name__}Pil")
    processor.image_processor = pillow_class.from_dict(processor.image_processor.to_dict())
    return processor


class Plain:
    def __init__(self, name, template=None, tiling=False, **image_options):
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
        self.image_options, options = image_options, {}
        if self.model.config.model_type in ("idefics3", "smolvlm") and not tiling:
            options = {
                "do_image_splitting": False,
                "size": {"longest_edge": self.model.config.vision_config.image_size},
            }
        self.processor = load_processor(name, **options)
        if template:
            self.processor.chat_template = template

    def inputs(self, turns, images, generation_prompt=False):
        messages = [
            {"role": turn["role"], "content": [part(piece) for piece in re.split("(<image>)", turn["text"]) if piece]}
            for turn in turns
        ]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=generation_prompt)
        shown = images[: sum(turn["text"].count("<image>") for turn in turns)]
        return self.processor(
            text=[text if generation_prompt else text.rstrip()],
            images=[shown] if shown else None,
            add_special_tokens=not text.startswith("<bos>"),
            return_tensors="pt",
            **self.image_options,
        )

    def answer_places(self, turns, images):
        """From the lengths of the conversation's beginnings."""
        places = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                start = self.inputs(turns[:index], images, generation_prompt=True).input_ids.shape[1]
                places += range(start, self.inputs(turns[: index + 1], images).input_ids.shape[1])
        return places

    def losses(self, turns, images):
        """The answer tokens' ids and losses."""
        inputs, places = self.inputs(turns, images), torch.tensor(self.answer_places(turns, images))
        ids, logits = inputs.input_ids[0, places], self.model(**inputs).logits[0, places - 1]
        return ids.tolist(), torch.nn.functional.cross_entropy(logits, ids, reduction="none")

    def answer(self, question, image, max_new_tokens):
        inputs = self.inputs(
            [{"role": "user", "text": f"<image>{question}" if image else question}], [image], generation_prompt=True
        )
        return self.model.generate(**inputs, max_new_tokens=max_new_tokens)[0, inputs.input_ids.shape[1] :].tolist()


def part(piece):
    return {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece}
