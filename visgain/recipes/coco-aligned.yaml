# The paper's two stages at a size that a laptop can run.
extends: coco
align:
  small:
    vision: google/siglip-base-patch16-224
    language: HuggingFaceTB/SmolLM2-135M-Instruct
    data: data/coco/captions.json
    images: SOURCE
    batch_size: 8
    micro_batch_size: 8
model.name: data/aligned/small
