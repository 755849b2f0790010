"""Join a vision tower and a language model with a two-layer projector, as LLaVA-1.5 does."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaImageProcessorPil,
    LlavaProcessor,
)
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from visgain.aligning.published import language_options, read_projector
from visgain.data.records import MARKER
from visgain.errors import VisgainError
from visgain.models.chat import Chat, template_text
from visgain.models.loading import load_weights
from visgain.models.preprocessor import from_pretrained, loading
from visgain.settings import AlignSettings, ModelSettings

CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
ROW_MULTIPLE = 8  # a GPU's fast kernels need the head's size to be one
# Put before a language model's own chat template, which takes each message as plain text.
IMAGES_AS_TEXT = """\
{%- set visgain = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set text -%}
        {%- for part in message['content'] if message['content'] is not string -%}
            {{- '<image>\\n' if part['type'] == 'image' else part['text'] -}}
        {%- else -%}
            {{- message['content'] -}}
        {%- endfor -%}
    {%- endset -%}
    {%- set visgain.messages = visgain.messages + [{'role': message['role'], 'content': text}] -%}
{%- endfor -%}
{%- set messages = visgain.messages -%}
"""


def assemble(settings: AlignSettings, dtype: torch.dtype, folder: Path) -> Any:
    """Saves the model in `folder`, and returns its processor. What is quick to check comes before the weights."""
    vision, language = settings.parts["vision"], settings.parts["language"]
    vision_config, options = tower_config(vision), language_options(language)
    tokenizer = from_pretrained(AutoTokenizer, language, **options)
    processor = make_processor(vision, vision_config, tokenizer, settings.template)
    chat = Chat(processor, None, processor.image_token_id)
    published = read_projector(settings.parts["projector"]) if settings.projector else None
    tower = load_weights(AutoModel, vision, config=vision_config, dtype=dtype)
    writer = load_weights(AutoModelForCausalLM, language, dtype=dtype, **options)
    make_room(writer, len(tokenizer))

    config = LlavaConfig(
        vision_config=tower.config,
        text_config=writer.config,
        image_token_index=processor.image_token_id,
        image_seq_length=(vision_config.image_size // vision_config.patch_size) ** 2,
        vision_feature_select_strategy=processor.vision_feature_select_strategy,
        tie_word_embeddings=writer.config.tie_word_embeddings,
    )
    with torch.device("meta"):
        model = LlavaForConditionalGeneration(config)
    torch.manual_seed(settings.seed)
    projector = LlavaMultiModalProjector(config)
    if published:
        if (found := published["linear_1.weight"].shape) != projector.linear_1.weight.shape:
            raise VisgainError(
                f"the projector of {settings.projector} leads from {found[-1]} to {found[0]} dimensions, and these "
                f"models have {vision_config.hidden_size} and {writer.config.hidden_size}"
            )
        projector.load_state_dict(published)
    model.model.vision_tower, model.model.multi_modal_projector = tower, projector.to(dtype)
    model.model.language_model, model.lm_head = writer.base_model, writer.get_output_embeddings()
    model.generation_config.eos_token_id = chat.stop_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


def tower_config(vision: ModelSettings) -> Any:
    config = from_pretrained(AutoConfig, vision)
    config = getattr(config, "vision_config", config)
    if config.model_type not in CLASS_TOKENS:
        raise VisgainError(f"{vision.name} is a '{config.model_type}' model, and the tower must be CLIP or SigLIP")
    config.vision_use_head = False
    return config


def make_processor(vision: ModelSettings, config: Any, tokenizer: Any, template: str | None) -> Any:
    """Images are padded to a square, as in LLaVA-1.5's tuning."""
    with loading(vision):
        own = LlavaImageProcessorPil.get_image_processor_dict(vision.absolute_name, revision=vision.revision)[0]
    side, class_tokens = config.image_size, CLASS_TOKENS[config.model_type]
    images = LlavaImageProcessorPil(
        **{name: own[name] for name in ("image_mean", "image_std", "resample") if name in own},
        size={"shortest_edge": side},
        crop_size={"height": side, "width": side},
        do_pad=True,
    )
    tokenizer.add_tokens([MARKER], special_tokens=True)
    has_own = not template and isinstance(tokenizer.chat_template, str)
    return LlavaProcessor(
        images,
        tokenizer,
        patch_size=config.patch_size,
        vision_feature_select_strategy="default" if class_tokens else "full",
        num_additional_image_tokens=class_tokens,
        chat_template=IMAGES_AS_TEXT + tokenizer.chat_template if has_own else template_text(template or "vicuna_v1"),
    )


@torch.no_grad()
def make_room(model: Any, tokens: int) -> None:
    """A new row is the mean of the old ones. It then takes at most one token's average share of any softmax."""
    if (rows := model.get_input_embeddings().num_embeddings) < tokens:
        model.resize_token_embeddings(tokens, pad_to_multiple_of=ROW_MULTIPLE, mean_resizing=False)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[rows:] = table[:rows].mean(0, dtype=torch.float32)
