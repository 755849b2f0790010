# The controlled study of docs/evidence.md on its test split. `python -m flows.study` runs it.
extends: scenes
arms.shuffled: {tokens: shuffled}
run_arms: [full, vig, paper, shuffled]
questions:
  pope: {data: data/scenes/test, sample: 1000, max_new_tokens: 4}
  chair: {data: data/scenes/test, sample: 1000, max_new_tokens: 64}
  blind-faith: {data: data/scenes/test/blind-faith.jsonl, sample: 1000, max_new_tokens: 4}
study:
  seeds: [1, 2, 3] # development had 0 and 10
  conditions:
    faulty: {}
    clean: {ingest.data: data/scenes/clean.json}
    unseen: {prepare.scenes.seed: 2, prepare.scenes.false_objects: 0.3, prepare.scenes.swapped: 0.15}
