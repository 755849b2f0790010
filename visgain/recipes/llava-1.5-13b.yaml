# LLaVA-1.5 13B as it was after its first stage, with the published projector.
extends: mix665k
align:
  stage1:
    vision: openai/clip-vit-large-patch14-336
    language: lmsys/vicuna-13b-v1.5
    projector: liuhaotian/llava-v1.5-mlp2x-336px-pretrain-vicuna-13b-v1.5
    template: vicuna_v1
model.name: data/aligned/stage1
generate.var.dimensions: [2100, 4743]
generate.var.threshold: 20
