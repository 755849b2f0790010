# What the controlled study's two splits share.
prepare:
  scenes: {train_images: 3000, eval_images: 1000, swapped: 0.1, false_objects: 0.4, seed: 0}
align:
  tiny:
    vision: data/scenes/tower
    language: data/scenes/language
    data: data/scenes/captions.json
    images: data/scenes/images
    epochs: 3
    learning_rate: 3.0e-3
    batch_size: 32
    micro_batch_size: 32
model.name: data/aligned/tiny
ingest.data: data/scenes/records.json
ingest.images: data/scenes/images
train.learning_rate: 1.0e-3
train.batch_size: 32
train.micro_batch_size: 32
generate.batch_size: 256
grade.protocols: {chair: phrases}
grade.assets: data/scenes/assets
report.gallery: 100
report.note: "Drawn scenes with a planted habit, and a tiny model."
