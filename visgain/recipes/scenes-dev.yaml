# The controlled study of docs/evidence.md on its development world and split, where the default rule was chosen.
extends: scenes
run_arms: [full, vig, paper]
questions:
  pope: {data: data/scenes/dev, sample: 1000, max_new_tokens: 4}
  chair: {data: data/scenes/dev, sample: 1000, max_new_tokens: 64}
  blind-faith: {data: data/scenes/dev/blind-faith.jsonl, sample: 1000, max_new_tokens: 4}
