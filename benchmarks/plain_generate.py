"""The yardstick for generation: stock transformers, one question at a time, in float32, with one tile."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


@dataclass
class PlainAnswer:
    beginnings: list[str]  # the text after each step
    gaps: list[float]  # between the two best logits at each step

    @property
    def text(self) -> str:
        return self.beginnings[-1]

    def gap_at_first_difference(self, other: str) -> float:
        """A floating-point tie shows as a gap near zero."""
        return self.gaps[next((step for step, text in enumerate(self.beginnings) if not other.startswith(text)), -1)]


class Plain:
    def __init__(self, name: str) -> None:
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
        size = {"longest_edge": self.model.config.vision_config.image_size}
        self.processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, size=size, backend="pil")

    def save(self, folder: Path) -> None:
        """With the one tile, and ready for batches, since lmms-eval has no options for either."""
        self.model.save_pretrained(folder)
        self.processor.tokenizer.padding_side = self.processor.tokenizer.init_kwargs["padding_side"] = "left"
        self.processor.save_pretrained(folder)

    def answer_all(self, asked: list[dict[str, Any]]) -> tuple[float, list[PlainAnswer]]:
        seconds, answers = 0.0, []
        for question in asked:
            started = time.perf_counter()
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question["prompt"]}]}
            text = self.processor.apply_chat_template([turn], add_generation_prompt=True)
            inputs = self.processor(
                text=text, images=[Image.open(question["path"]).convert("RGB")], return_tensors="pt"
            )
            output = self.model.generate(
                **inputs,
                max_new_tokens=question["limit"],
                do_sample=False,
                return_dict_in_generate=True,
                output_logits=True,
            )
            seconds += time.perf_counter() - started
            ids = output.sequences[0, inputs.input_ids.shape[1] :]
            beginnings = self.processor.batch_decode([ids[: n + 1] for n in range(len(ids))], skip_special_tokens=True)
            best = torch.cat(output.logits).topk(2).values
            answers.append(PlainAnswer([text.strip() for text in beginnings], (best[:, 0] - best[:, 1]).tolist()))
        return seconds, answers
