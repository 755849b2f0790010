"""Tiny random models in the file layouts of the published ones, under the same names."""

import io
import json

import sentencepiece
import torch
import transformers

from tests import tiny
from tests.samples import write_json

CLIP = "openai/clip-vit-large-patch14-336"
SHARE_TOWER = "Lin-Chen/ShareGPT4V-7B_Pretrained_vit-large336-l12"
SHARE = f"{SHARE_TOWER}_vicuna-7b-v1.5"
SIGLIP, SMOLLM = "google/siglip-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
VICUNA = "lmsys/vicuna-{}-v1.5"
PROJECTOR = "liuhaotian/llava-v1.5-mlp2x-336px-pretrain-vicuna-{}-v1.5"
WIDTHS, TOWER = {"7b": 32, "13b": 40}, {**tiny.VISION, "hidden_size": 16, "num_hidden_layers": 3}
CLIP_IMAGES = {
    "feature_extractor_type": "CLIPFeatureExtractor",
    "crop_size": 32,
    "size": 32,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_model(kind, config):
    model = kind(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((0.2 * torch.randn_like(weight) + (weight.ndim == 1) * weight).bfloat16())
    return model


def save_pickles(folder, weights, config, parts=1):
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    names = (
        [f"pytorch_model-0000{part + 1}-of-0000{parts}.bin" for part in range(parts)]
        if parts > 1
        else ["pytorch_model.bin"]
    )
    places = {key: names[number * parts // len(weights)] for number, key in enumerate(weights)}
    for name in names:
        torch.save({key: weights[key] for key in weights if places[key] == name}, folder / name)
    if parts > 1:
        write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": places})


def save_vicuna(folder, weights, config):
    """With a SentencePiece model for its only tokenizer, and settings for sampling that transformers won't save."""
    save_pickles(folder, weights, config, parts=2)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=config["vocab_size"],
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    own = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True, "add_eos_token": False}
    write_json(folder / "tokenizer_config.json", roles | own)
    write_json(folder / "special_tokens_map.json", roles | {"pad_token": "<unk>"})
    write_json(folder / "generation_config.json", {"max_length": 4096, "temperature": 0.9, "top_p": 0.6})


def prefixed(prefix, module):
    return {prefix + name.removeprefix("vision_model."): weight for name, weight in module.state_dict().items()}


def save_all(root):
    """Returns the tower, projector and language model of each recipe, as modules."""
    torch.manual_seed(0)
    clip = transformers.CLIPConfig(vision_config=TOWER, text_config={**tiny.SIZES, "vocab_size": 49408})
    towers = {name: random_model(transformers.CLIPVisionModel, clip.vision_config) for name in (CLIP, SHARE_TOWER)}
    for name, config in ((CLIP, clip), (SHARE_TOWER, clip.vision_config)):
        others = transformers.CLIPModel(clip).state_dict() if name == CLIP else {}
        save_pickles(root / name, others | prefixed("vision_model.", towers[name]), json.loads(config.to_json_string()))
        write_json(root / name / "preprocessor_config.json", CLIP_IMAGES)

    parts = {}
    for recipe in ("llava-1.5-7b", "llava-1.5-13b", "sharegpt4v-7b"):
        size = recipe.rpartition("-")[2]
        sizes = tiny.SIZES | {"hidden_size": WIDTHS[size], "vocab_size": 352, "max_position_embeddings": 4096}
        llama = random_model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes))
        layers = torch.nn.Linear(16, WIDTHS[size]), torch.nn.GELU(), torch.nn.Linear(WIDTHS[size], WIDTHS[size])
        projector = random_model(lambda layers: torch.nn.Sequential(*layers), layers)
        config = sizes | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float16"}
        joined = config | {"mm_hidden_size": 16, "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2}
        projecting = {name: weight.bfloat16() for name, weight in prefixed("model.mm_projector.", projector).items()}
        if recipe.startswith("llava"):
            save_vicuna(root / VICUNA.format(size), llama.state_dict(), config)
            (folder := root / PROJECTOR.format(size)).mkdir(parents=True)
            torch.save(projecting, folder / "mm_projector.bin")
            write_json(folder / "config.json", joined | {"model_type": "llava"})
        else:
            inside = prefixed("model.vision_tower.vision_tower.vision_model.", towers[SHARE_TOWER])
            own = {"model_type": "share4v", "architectures": ["Share4VLlamaForCausalLM"]}
            save_vicuna(root / SHARE, llama.state_dict() | inside | projecting, joined | own)
        parts[recipe] = towers[CLIP if recipe.startswith("llava") else SHARE_TOWER], projector, llama

    siglip = transformers.SiglipConfig(vision_config=TOWER, text_config={**tiny.SIZES, "vocab_size": 49408})
    random_model(transformers.SiglipModel, siglip).save_pretrained(root / SIGLIP)
    transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(root / SIGLIP)
    words = tiny.chatml_tokenizer([], chat_template=CHATML)
    smol = tiny.text_config(words, tie_word_embeddings=True)
    tiny.save(root / SMOLLM, transformers.LlamaForCausalLM, smol, words, 0)
    return parts
