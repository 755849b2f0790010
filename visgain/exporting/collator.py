"""Batches for transformers' Trainer and TRL's SFTTrainer, with labels at the active tokens alone.

`visgain export` copies this file beside the data. It imports nothing of visgain's, so that it runs wherever the
trainer does.
"""

from typing import Any

import torch

IGNORED = -100


class Collator:
    def __init__(self, processor: Any, **image_options: Any) -> None:
        self.processor = processor
        self.image_options = image_options

    def __call__(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        if "answers" not in records[0]:
            raise ValueError("the records have lost their masks: set remove_unused_columns=False")
        texts, bos = [record["visgain_text"] for record in records], self.processor.tokenizer.bos_token
        images = [[image.convert("RGB") for image in record["images"]] for record in records]
        options = {**self.image_options, "input_data_format": "channels_last"}
        batch = self.processor(
            text=texts,
            add_special_tokens=not (bos and texts[0].startswith(bos)),
            padding=True,
            padding_side="right",
            return_tensors="pt",
            **({"images": images, "images_kwargs": options} if any(images) else {}),
        )
        labels = [answer_labels(ids, record) for ids, record in zip(batch["input_ids"], records, strict=True)]
        return {**batch, "labels": torch.stack(labels)}


def answer_labels(ids: torch.Tensor, record: dict[str, Any]) -> torch.Tensor:
    """An answer is found by its stop token, since the number of image tokens depends on the processor."""
    labels = torch.full_like(ids, IGNORED)
    for answer in record["answers"]:
        own = torch.tensor(answer["token_ids"])
        stops = (ids == own[-1]).nonzero().flatten().tolist()[answer["stops_before"] :]
        span = slice(stops[0] + 1 - len(own), stops[0] + 1) if stops else slice(0)
        if not torch.equal(ids[span], own):
            raise ValueError(f"record {record['position']} has other tokens here: export it for this model")
        labels[span] = own.where(torch.tensor(answer["active"]), IGNORED)
    return labels


def step_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
    """For Trainer's `compute_loss_func`. Without it, Qwen-VL models weigh each micro-batch alike, not each token."""
    active = labels[:, 1:] != IGNORED
    logits = outputs.logits[:, :-1][active].float()
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:][active], reduction="sum")
    return total / (active.sum() if num_items_in_batch is None else num_items_in_batch)
