"""LLaVA-1.5 with random weights and a made-up vocabulary, so that nothing has to be downloaded."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIALS = ["<unk>", "<s>", "</s>", "<pad>", "<image>", "USER:", "ASSISTANT:"]
PARTS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
# The language model, the tower, the side of an image, and the vocabulary.
SHAPES = {
    "7b": ((4096, 11008, 32, 32), (1024, 4096, 24, 16), 336, 32064),
    "small": ((512, 1376, 8, 8), (128, 512, 6, 2), 336, 4008),  # in the same proportions, for a CPU
    "tiny": ((16, 32, 1, 2), (16, 32, 2, 2), 28, 1000),  # so that all but the model shows
}


def word(number: int) -> str:
    return f"w{number}"


def build_template(image_marker: str) -> str:
    return (
        "{% for m in messages %}{{ m['role'].upper() }}:{% for part in m['content'] %} "
        f"{{{{ part['text'] if part['type'] == 'text' else '{image_marker}' }}}}{{% endfor %}}"
        "{{ '</s>' if m['role'] == 'assistant' else '' }} {% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )


def build_tokenizer(size: int, image_tokens: list[str]) -> Any:
    """One token for each word. The ids of `image_tokens` start at 4."""
    reserved = [*SPECIALS[:4], *image_tokens, *SPECIALS[5:]]
    vocabulary = {token: id for id, token in enumerate([*reserved, *map(word, range(size - len(reserved)))])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    roles = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), SPECIALS, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=image_tokens, **roles)


def save_preprocessor(folder: Path, shape: str) -> Any:
    """Returns the config."""
    text, vision, side, size = SHAPES[shape]
    tokenizer = build_tokenizer(size, ["<image>"])
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    transformers.LlavaProcessor(
        pixels, tokenizer, 14, "default", build_template("<image>"), num_additional_image_tokens=1
    ).save_pretrained(folder)
    # The weights' spread is LLaVA's 0.02 at full width, and larger where narrow, so that the image still matters.
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **dict(zip(PARTS, vision, strict=True)), image_size=side, patch_size=14
        ),
        text_config=transformers.LlamaConfig(
            **dict(zip(PARTS, text, strict=True)),
            vocab_size=size,
            max_position_embeddings=4096,
            initializer_range=1.28 / text[0] ** 0.5,
        ),
        image_token_index=SPECIALS.index("<image>"),
        image_seq_length=(side // 14) ** 2,
    )
    config.save_pretrained(folder)
    return config


def save_model(folder: Path, shape: str) -> Path:
    transformers.set_seed(0)
    transformers.LlavaForConditionalGeneration(save_preprocessor(folder, shape)).save_pretrained(folder)
    return folder
