"""How well texts fit images in the eyes of SigLIP or CLIP: the usual filter, which VIG is compared with."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import polars as pl
import torch
import transformers

from visgain.chunks import open_chunks
from visgain.loops import progress
from visgain.models.features import LoadImage
from visgain.models.loading import load_weights, weight_digests
from visgain.models.preprocessor import from_pretrained
from visgain.settings import ModelSettings
from visgain.storage import code_fingerprint, fingerprint


def similarities(pairs: pl.DataFrame, load_image: LoadImage, own: ModelSettings, device: torch.device) -> pl.Series:
    """The cosine for each `image` and `text`. A text is cut at the model's limit: 64 tokens for SigLIP."""
    model = load_weights(transformers.AutoModel, own, dtype=torch.float32)
    processor = from_pretrained(transformers.AutoProcessor, own)
    made_by = weight_digests(model), processor.to_dict(), code_fingerprint("analysis/similarity.py", "data/images.py")
    wanted = pairs.lazy().select("image", "text", key=pl.concat_str("image", "text", separator=" "))
    with open_chunks("scores", fingerprint(made_by), {"cosine": pl.Float32}, own.name) as chunks:
        pending = chunks.missing(wanted).collect()
        rows = cosines(pending, load_image, model.to(device).eval(), processor)
        chunks.save(progress(rows, "similarity", "pairs", len(pending)))
        return chunks.found(wanted).collect()["cosine"]


@torch.inference_mode()
def cosines(pairs: pl.DataFrame, load_image: LoadImage, model: Any, processor: Any) -> Iterator[dict[str, Any]]:
    # SigLIP was trained on texts that are padded to this length, and reads the last position.
    padding = {"padding": "max_length", "max_length": model.config.text_config.max_position_embeddings}

    @cache
    def meaning(text: str) -> torch.Tensor:
        inputs = processor.tokenizer(text, truncation=True, return_tensors="pt", **padding)
        return model.get_text_features(inputs["input_ids"].to(model.device)).pooler_output

    for (image,), group in pairs.group_by("image"):
        pixels = processor.image_processor(load_image(image), return_tensors="pt").to(model.device)
        seen = model.get_image_features(**pixels).pooler_output
        for key, text in group.select("key", "text").iter_rows():
            yield {"key": key, "cosine": torch.cosine_similarity(seen, meaning(text)).item()}
