# ShareGPT4V 7B as it was after its first stage, which also tuned the tower and the language model.
extends: llava-1.5-7b
align.stage1.vision: Lin-Chen/ShareGPT4V-7B_Pretrained_vit-large336-l12
align.stage1.language: Lin-Chen/ShareGPT4V-7B_Pretrained_vit-large336-l12_vicuna-7b-v1.5
align.stage1.projector: Lin-Chen/ShareGPT4V-7B_Pretrained_vit-large336-l12_vicuna-7b-v1.5
ingest.data: SOURCE/sharegpt4v/sharegpt4v_mix665k_cap23k_coco-ap9k_lcs3k_sam9k_div2k.json
