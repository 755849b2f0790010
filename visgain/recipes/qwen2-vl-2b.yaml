# Not one of the paper's models, and already instruction-tuned. It needs the torchvision extra.
extends: mix665k
model.name: Qwen/Qwen2-VL-2B-Instruct
model.image_options: {max_pixels: 451584} # at most 576 tokens, as LLaVA has
