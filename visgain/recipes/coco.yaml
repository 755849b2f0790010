# A COCO-format folder, with the demo's model.
prepare:
  coco: {source: SOURCE, train_images: null, eval_images: null, swapped: 0.0, seed: 0}
ingest.data: data/coco/records.json
ingest.images: SOURCE
train.batch_size: 8
train.micro_batch_size: 8
questions:
  pope: {data: data/coco/evaluation}
  chair: {data: data/coco/evaluation}
  blind-faith: {data: data/coco/blind-faith.jsonl}
grade.protocols: {chair: phrases} # for COCO's own classes, `original` is the published scorer
grade.assets: data/coco/assets
report.note: ""
