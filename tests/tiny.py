"""Tiny random models of the real transformers classes, saved as a hub checkpoint would be."""

from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "User: Assistant: USER: ASSISTANT: Describe the image in detail. What colour is it? Is there a star in the image?",
    "Yes. No. The image shows a red circle, two blue squares and a green star at the top left and the bottom right.",
    "Answer the question using a single word or phrase. A chat between a curious user and an assistant.",
]
SMOL_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m['role'] | capitalize }}:"
    "{% if m['content'][0]['type'] != 'image' %} {% endif %}"
    "{% for part in m['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Like the public copies of LLaVA-1.5's, it ends an answer with a space.
STOPLESS_TEMPLATE = (
    "{% for m in messages %}{{ m['role'].upper() }}: "
    "{% for part in m['content'] %}{{ part['text'] + ' ' if part['type'] == 'text' else '<image>\n' }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
GEMMA_TEMPLATE = (
    "<bos>{% for m in messages %}<start_of_turn>{{ 'model' if m['role'] == 'assistant' else 'user' }}\n"
    "{% for part in m['content'] %}{{ part['text'] | trim if part['type'] == 'text' else '<start_of_image>' }}"
    "{% endfor %}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
# Weights this large make every logit depend on the image and on each token's position.
VISION = {**SIZES, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def chatml_template(image):
    return (
        "{% if messages[0]['role'] != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% for part in m['content'] %}"
        f"{{{{ part['text'] if part['type'] == 'text' else '{image}' }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer(specials, vocab_size, prepend=None, **roles):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(CORPUS, trainer)
    if prepend:
        bpe.post_processor = processors.TemplateProcessing(
            single=f"{prepend} $A", special_tokens=[(prepend, bpe.token_to_id(prepend))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>", **roles)


def text_config(words, kind=transformers.LlamaConfig, **own):
    return kind(
        **SIZES,
        **own,
        num_key_value_heads=2,
        vocab_size=len(words),
        max_position_embeddings=1024,
        initializer_range=0.2,
        pad_token_id=words.pad_token_id,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
    )


def save(folder, model_class, config, processor, seed):
    torch.manual_seed(seed)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or name.endswith(("bias", "_gate")):
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_idefics3(folder, seed=0, vocab_size=380, family="Idefics3"):
    specials = ["<pad>", "<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    words = tokenizer(specials, vocab_size, bos_token="<|im_start|>", eos_token="<end_of_utterance>")
    images = real(f"{family}ImageProcessorPil")(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    videos = [transformers.SmolVLMVideoProcessor()] if family == "SmolVLM" else []
    processor = real(f"{family}Processor")(images, words, *videos, image_seq_len=4, chat_template=SMOL_TEMPLATE)
    config = real(f"{family}Config")(
        vision_config=VISION,
        text_config=text_config(words),
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=words.pad_token_id,
        scale_factor=2,
    )
    return save(folder, real(f"{family}ForConditionalGeneration"), config, processor, seed)


def save_llava(folder, family="Llava"):
    words = tokenizer(["<pad>", "<s>", "</s>", "<image>"], 340, prepend="<s>", bos_token="<s>", eos_token="</s>")
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if family == "LlavaNext" else {}
    images = real(f"{'LlavaNext' if grids else 'Llava'}ImageProcessorPil")(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, **grids
    )
    processor = real("LlavaNextProcessor" if grids else "LlavaProcessor")(
        images,
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=STOPLESS_TEMPLATE,
    )
    # LLaVA-NeXT's Mistral, with a window shorter than most records.
    text = text_config(words, transformers.MistralConfig, sliding_window=100) if grids else text_config(words)
    config = real(f"{family}Config")(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=text,
        image_token_index=words.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
        **grids,
        **({"vision_feature_layers": [-2, -1]} if family == "VipLlava" else {}),
    )
    return save(folder, real(f"{family}ForConditionalGeneration"), config, processor, 0)


def save_gemma3(folder):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    specials = ["<pad>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", *marks.values()]
    words = tokenizer(specials, 360, "<bos>", bos_token="<bos>", eos_token="<eos>", extra_special_tokens=marks)
    words.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # as in Gemma's, they merge with those around an image
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, words, GEMMA_TEMPLATE, image_seq_length=16)
    window = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text_config(words, transformers.Gemma3TextConfig, head_dim=8, query_pre_attn_scalar=8, **window),
        vision_config=transformers.SiglipVisionConfig(**VISION, vision_use_head=False),
        mm_tokens_per_image=16,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
        tie_word_embeddings=False,
    )
    return save(folder, transformers.Gemma3ForConditionalGeneration, config, processor, 0)


def chatml_tokenizer(marks, **options):
    return tokenizer(["<pad>", "<|im_start|>", "<|im_end|>", *marks], 400, eos_token="<|im_end|>", **options)


def save_qwen(folder, family):
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    words = chatml_tokenizer([*marks.values(), "<|vision_end|>", "<|endoftext|>"])
    third = family.startswith("Qwen3")
    patch = 16 if third else 14
    size = {"shortest_edge": 24 * patch**2, "longest_edge": 64 * patch**2}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch)
    videos = transformers.Qwen3VLVideoProcessor() if third else transformers.Qwen2VLVideoProcessor()
    template = chatml_template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = real("Qwen3VLProcessor" if third else f"{family}Processor")(
        images, words, videos, chat_template=template
    )
    sizes = {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 32}
    vision = {
        "Qwen2VL": {"embed_dim": 16, "hidden_size": 32},
        "Qwen2_5_VL": {**sizes, "window_size": 56, "fullatt_block_indexes": [1]},
        "Qwen3VL": {**sizes, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        "Qwen3_5": {**sizes, "num_position_embeddings": 16},
    }[family]
    # A small base, so that each of the three axes turns by enough to matter.
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    own = {"head_dim": 8} if third else {}
    if family == "Qwen3_5":
        own |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
        own |= {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    config = real(f"{family}Config")(
        text_config=text_config(words, dict, rope_parameters=rope, **own),
        vision_config={"depth": 3, "num_heads": 2, "patch_size": patch, **vision},
        **{f"{name}_token_id": words.convert_tokens_to_ids(mark) for name, mark in marks.items()},
        vision_end_token_id=words.convert_tokens_to_ids("<|vision_end|>"),
    )
    return save(folder, real(f"{family}ForConditionalGeneration"), config, processor, 0)


def save_internvl(folder):
    marks = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    words = chatml_tokenizer(marks.values(), extra_special_tokens={f"{name}_token": m for name, m in marks.items()})
    images = transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    processor = transformers.InternVLProcessor(
        images, words, transformers.InternVLVideoProcessor(), 4, chatml_template("<IMG_CONTEXT>\n")
    )
    config = transformers.InternVLConfig(
        vision_config=VISION | {"image_size": [32, 32], "patch_size": [8, 8]},
        text_config=text_config(words, transformers.Qwen2Config),
        image_token_id=words.context_image_token_id,
        image_seq_length=4,
    )
    return save(folder, transformers.InternVLForConditionalGeneration, config, processor, 0)


def save_mllama(folder):
    specials = ["<pad>", "<bos>", "<|im_start|>", "<|im_end|>", "<|python_tag|>", "<|image|>"]
    words = tokenizer(specials, 350, bos_token="<bos>", eos_token="<|im_end|>")
    images = transformers.MllamaImageProcessorPil(size={"height": 32, "width": 32}, max_image_tiles=2)
    processor = transformers.MllamaProcessor(images, words, "<bos>" + chatml_template("<|image|>"))
    tiles = {"max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    layers = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    config = transformers.MllamaConfig(
        vision_config=transformers.MllamaVisionConfig(**VISION, **tiles, **layers),
        text_config=text_config(words, transformers.MllamaTextConfig, cross_attention_layers=[1]),
        image_token_index=words.convert_tokens_to_ids("<|image|>"),
    )
    return save(folder, transformers.MllamaForConditionalGeneration, config, processor, 0)


def real(name):
    return getattr(transformers, name)


SAVERS = {
    "idefics3": save_idefics3,
    "llava": save_llava,
    "llava_next": partial(save_llava, family="LlavaNext"),
    "gemma3": save_gemma3,
    "vipllava": partial(save_llava, family="VipLlava"),
    "mllama": save_mllama,
    "smolvlm": partial(save_idefics3, family="SmolVLM"),
    "qwen2_vl": partial(save_qwen, family="Qwen2VL"),
    "qwen2_5_vl": partial(save_qwen, family="Qwen2_5_VL"),
    "qwen3_vl": partial(save_qwen, family="Qwen3VL"),
    "internvl": save_internvl,
    "qwen3_5": partial(save_qwen, family="Qwen3_5"),
}
# With no fast path: a LLaVA of another kind, one that sees images by cross-attention, and one with linear attention.
PLAIN = ("vipllava", "mllama", "qwen3_5")
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 32}}  # for idefics3
FAMILIES = list(SAVERS)
FAST_FAMILIES = [family for family in FAMILIES if family not in PLAIN]
