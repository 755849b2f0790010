# What the full-size recipes share: LLaVA-1.5's tuning data and schedule on 8 GPUs, and the paper's benchmarks.
prepare: {}
ingest.data: SOURCE/llava_v1_5_mix665k.json
ingest.images: SOURCE
model.max_length: 2048
cluster.address: local
run_arms: [full, paper]
train.learning_rate: 2.0e-5
train.batch_size: 128
train.micro_batch_size: 16
train.gradient_checkpointing: true
train.processes: 8
train.parallel: fsdp
download: {llava-wild: hub, mmvet: hub, mmbench: hub, docvqa: hub, pope: hub, chair: hub, mmhal: hub, blind-faith: hub}
questions:
  llava-wild: {data: data/downloads/llava-wild}
  mmvet: {data: data/downloads/mmvet}
  mmbench: {data: data/downloads/mmbench}
  docvqa: {data: data/downloads/docvqa}
  pope: {data: data/downloads/pope}
  chair: {data: data/downloads/chair}
  mmhal: {data: data/downloads/mmhal}
  blind-faith: {data: data/downloads/blind-faith}
grade.protocols: {}
grade.assets: null
analyse.attention: {layers: {benchmark: chair}}
analyse.distribution: {sources: {benchmarks: [pope, docvqa, mmbench]}}
analyse.faith: {arms: {}}
report.note: ""
