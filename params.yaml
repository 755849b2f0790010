# Every setting is described in docs/settings.md. A section has the name of the stage that reads it.

# Makes data/<recipe>. With your own data, write `prepare: {}` and point ingest and questions at your files.
prepare:
  demo:
    source: visgain/recipes/photographs.json
    train_images: 24
    eval_images: 8
    swapped: 0.1
    seed: 0

# Each entry joins a tower and a language model as data/aligned/NAME, for model.name. See docs/paper.md.
align: {}

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  revision: null
  device: auto
  dtype: auto
  trust_remote_code: false
  template: null
  image_options: null
  max_length: null

# With `tune: {scorer: {}}`, the model is first tuned on all records, and that copy scores them.
tune: {}

# Ray spreads blur, score and generate over GPUs and machines.
cluster:
  address: null # local, auto or HOST:PORT
  workers: null

ingest:
  data: data/demo/records.json # a file, a folder, a hub data set, or a list of them
  images: data/demo/images # null for beside the data
  fetch_images: false
  max_rejected: 0.05

blur:
  exact: false

score:
  reference: blur # or grey, which is faster
  batch_tokens: null
  feature_budget_gb: 10

# `vig` has the default rule, and `paper` the paper's. docs/settings.md has an arm's other fields.
arms:
  full: {keep: 1.0, records: vig, tokens: all, seed: 0}
  random: {keep: 0.7, records: random, tokens: all, seed: 0}
  samples: {keep: 0.7, records: vig, tokens: all, seed: 0}
  paper: {keep: 0.7, records: vig, tokens: paper, seed: 0}
  vig: {keep: null, records: support, tokens: sentences, seed: 0}

run_arms: [full, vig]

train:
  model: null # the one that scores
  revision: null
  template: null
  image_options: null
  method: full # lora or projector
  epochs: 1
  learning_rate: 5.0e-5
  batch_size: 4
  micro_batch_size: null # 4 records on a CPU, 4,096 tokens on a GPU
  warmup: 0.03
  lora_rank: 16
  gradient_checkpointing: false
  processes: 1
  parallel: ddp # or fsdp

# Hub data sets to put in data/downloads/<benchmark>, such as `docvqa: hub`.
download: {}

# The benchmarks to run. docs/benchmarks.md says where the data of each comes from.
questions:
  pope: {data: data/demo/evaluation, max_new_tokens: 64}
  chair: {data: data/demo/evaluation, max_new_tokens: 64}
  mmhal: {data: data/demo/mmhal.json, max_new_tokens: 64}
  mmbench: {data: data/demo/mmbench.tsv, max_new_tokens: 64}

generate:
  decoding: greedy # vcd, pai or var
  batch_size: 32

# Further answers from a trained arm, such as `vig-pai: {arm: vig, decoding: pai}`. See docs/rivals.md.
decode: {}

grade:
  protocols: {chair: phrases, mmhal: demo, mmbench: exact} # `{}` gives each benchmark its official one
  assets: data/demo/assets # null to download them
  judge: {model: null, url: null, runs: 1} # the key comes from OPENAI_API_KEY
  resamples: 2000
  seed: 0

# Each entry is a plot, such as `attention: {layers: {benchmark: chair}}`. See docs/analyses.md.
analyse: {attention: {}, distribution: {}, faith: {}, swap: {}, planted: {}}

report:
  examples: 8
  gallery: 500
  note: "Demo on a few dozen records: it shows the machinery, not the paper's result."
