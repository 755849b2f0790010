# The study on photographs in docs/evidence.md. `python -m flows.study` runs it.
extends: coco
prepare.coco.train_images: 150
prepare.coco.eval_images: 80
questions.pope.max_new_tokens: 8
questions.chair.max_new_tokens: 96
questions.blind-faith.max_new_tokens: 8
report.note: "A few hundred photographs and one seed: descriptive only."
study:
  seeds: [0]
  conditions:
    clean: {}
    noisy: {prepare.coco.swapped: 0.15, prepare.coco.false_objects: 0.3}
  pairs: [[noisy/full, clean/full]]
