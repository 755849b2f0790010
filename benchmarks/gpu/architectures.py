"""Published architectures with random weights, and the amount of work that each is timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.random_llava import PARTS, build_template, build_tokenizer, save_preprocessor

TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}


@dataclass(frozen=True)
class Architecture:
    save_preprocessor: Callable[[Path], Any]  # returns the config
    record_count: int  # that visgain scores. The other runs take a fraction
    stock_batch_size: int  # records in one scoring batch of the stock loop. Training takes half as many
    vocabulary_size: int = 30_000  # of the workload


def name_dimensions(*dimensions: int) -> dict[str, int]:
    return dict(zip(PARTS, dimensions, strict=True))


def save_qwen3_vl_2b(directory: Path) -> Any:
    image_tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, patch_size=16),
        build_tokenizer(151_936, image_tokens),
        transformers.Qwen3VLVideoProcessor(),
        build_template("<|vision_start|><|image_pad|><|vision_end|>"),
    ).save_pretrained(directory)
    rotary = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "rope_parameters": rotary}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
    return transformers.Qwen3VLConfig(
        text_config={**name_dimensions(2048, 6144, 28, 16), **text, **TOKEN_IDS},
        vision_config={**vision, "deepstack_visual_indexes": [5, 11, 17]},
        image_token_id=4,
        video_token_id=5,
        vision_start_token_id=6,
        vision_end_token_id=7,
        tie_word_embeddings=True,
    )


def save_smolvlm_256m(directory: Path) -> Any:
    tile = {"longest_edge": 512}
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(size=tile, max_image_size=tile, do_image_splitting=False),
        build_tokenizer(49_280, ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]),
        64,
        build_template("<image>"),
    ).save_pretrained(directory)
    text = {"num_key_value_heads": 3, "vocab_size": 49_280, "max_position_embeddings": 8192}
    return transformers.Idefics3Config(
        vision_config={**name_dimensions(768, 3072, 12, 12), "image_size": 512, "patch_size": 16},
        text_config=transformers.LlamaConfig(**name_dimensions(576, 1536, 30, 9), **text, **TOKEN_IDS),
        image_token_id=4,
        pad_token_id=3,
        scale_factor=4,
    )


ARCHITECTURES = {
    "llava-7b": Architecture(partial(save_preprocessor, shape="7b"), record_count=1024, stock_batch_size=8),
    "qwen3-vl-2b": Architecture(save_qwen3_vl_2b, record_count=2048, stock_batch_size=16),
    "smolvlm-256m": Architecture(save_smolvlm_256m, record_count=8192, stock_batch_size=32),
    # For a test of the benchmark itself.
    "tiny": Architecture(partial(save_preprocessor, shape="tiny"), 32, stock_batch_size=2, vocabulary_size=900),
}


def save_checkpoint(architecture: Architecture, directory: Path, device: torch.device, dtype: torch.dtype) -> None:
    config = architecture.save_preprocessor(directory)
    transformers.set_seed(0)
    with device:
        transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).save_pretrained(directory)
