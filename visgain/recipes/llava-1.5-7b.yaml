# LLaVA-1.5 7B as it was after its first stage, with the published projector.
extends: mix665k
align:
  stage1:
    vision: openai/clip-vit-large-patch14-336
    language: lmsys/vicuna-7b-v1.5
    projector: liuhaotian/llava-v1.5-mlp2x-336px-pretrain-vicuna-7b-v1.5
    template: vicuna_v1
model.name: data/aligned/stage1
generate.var.dimensions: [1415, 2533]
generate.var.threshold: 20
