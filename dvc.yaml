# The only definition of the pipeline. Each stage lists the code that it runs, so that an edit reruns what it touches.
# A stage learns its arm from DVC_STAGE: no name from params.yaml passes through a shell.
vars:
  # The sections that a params.yaml may lack.
  - {align: {}, tune: {}, decode: {}, analyse: {attention: {}, distribution: {}, faith: {}, swap: {}, planted: {}}}

stages:
  watch:
    desc: Checks that no stage would delete a user's file, and fingerprints the inputs and the shared modules.
    cmd: python -m stages.watch
    always_changed: true
    outs: [data/watched]

  prepare:
    foreach: ${prepare}
    do:
      cmd: python -m stages.prepare
      deps:
        - data/watched/prepare@${key}.json
        - data/watched/library.json
        - stages/prepare.py
        - visgain/recipes
        - visgain/data
        - visgain/evaluation
      params:
        - prepare.${key}
      outs:
        - data/${key}
        - data/prepared/${key}.json
      metrics:
        - data/metrics/prepare@${key}.json

  align:
    foreach: ${align}
    do:
      cmd: python -m stages.align
      deps:
        - data/watched/align@${key}.json
        - data/prepared
        - data/watched/library.json
        - stages/align.py
        - visgain/aligning
        - visgain/data
        - visgain/models
        - visgain/scoring/engine.py
        - visgain/scoring/preprocessing.py
        - visgain/scoring/results.py
        - visgain/selection
        - visgain/training
      params:
        - align.${key}
        - model.dtype
        - ingest.max_rejected
      outs:
        - data/aligned/${key}
      metrics:
        - data/metrics/align@${key}.json

  ingest:
    cmd: python -m stages.ingest
    deps:
      - data/watched/ingest.json
      - data/prepared
      - data/watched/library.json
      - stages/ingest.py
      - visgain/data
    params: [ingest]
    outs: [data/run/ingest]
    metrics:
      - data/metrics/ingest.json

  blur:
    cmd: python -m stages.blur
    deps:
      - data/run/ingest/images
      - data/watched/library.json
      - stages/blur.py
      - visgain/data
    params: [blur, score.reference]
    outs: [data/run/blurred]
    metrics:
      - data/metrics/blur.json

  tune:
    foreach: ${tune}
    do:
      cmd: python -m stages.tune
      deps:
        - data/run/ingest
        - data/watched/model.json
        - data/aligned
        - data/watched/library.json
        - stages/tune.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/data/rejections.py
        - visgain/data/shards.py
        - visgain/models
        - visgain/scoring/engine.py
        - visgain/scoring/preprocessing.py
        - visgain/scoring/results.py
        - visgain/selection
        - visgain/training
      params:
        - ingest.max_rejected
        - model
        - train
        - tune.${key}
      outs:
        - data/tuned/${key}
      metrics:
        - data/metrics/tune@${key}.json

  score:
    cmd: python -m stages.score
    deps:
      - data/run/ingest
      - data/run/blurred
      - data/watched/model.json
      - data/aligned
      - data/watched/tune.json
      - data/tuned
      - data/watched/library.json
      - stages/score.py
      - visgain/reporting/summaries.py
      - visgain/selection/reasons.py
      - visgain/data
      - visgain/models
      - visgain/scoring
    params: [model, blur, score, ingest.max_rejected]
    outs: [data/run/scores.parquet, data/run/rejected.parquet]
    metrics:
      - data/metrics/score.json

  select:
    foreach: ${run_arms}
    do:
      cmd: python -m stages.select
      deps:
        - data/run/ingest/records.parquet
        - data/run/scores.parquet
        - data/watched/library.json
        - stages/select.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/models
        - visgain/selection
      params:
        - arms.${item}
      outs:
        - data/run/selections/${item}.parquet
      metrics:
        - data/metrics/select@${item}.json

  mask:
    foreach: ${run_arms}
    do:
      cmd: python -m stages.mask
      deps:
        - data/run/scores.parquet
        - data/run/selections/${item}.parquet
        - data/watched/library.json
        - stages/mask.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/models
        - visgain/selection
      params:
        - arms.${item}
      outs:
        - data/run/masks/${item}.parquet
      metrics:
        - data/metrics/mask@${item}.json

  train:
    foreach: ${run_arms}
    do:
      cmd: python -m stages.train
      deps:
        - data/run/ingest
        - data/run/scores.parquet
        - data/run/masks/${item}.parquet
        - data/watched/base_model.json
        - data/aligned
        - data/watched/library.json
        - stages/train.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/data/rejections.py
        - visgain/data/shards.py
        - visgain/models
        - visgain/scoring/engine.py
        - visgain/scoring/preprocessing.py
        - visgain/scoring/results.py
        - visgain/selection
        - visgain/training
      params:
        - ingest.max_rejected
        - model
        - train
        - arms.${item}
      outs:
        - data/run/models/${item}
      metrics:
        - data/metrics/train@${item}.json

  download:
    foreach: ${download}
    do:
      cmd: python -m stages.download
      deps:
        - data/watched/download@${key}.json
        - data/watched/library.json
        - stages/download.py
        - visgain/data
        - visgain/evaluation
      params:
        - download.${key}
      outs:
        - data/downloads/${key}
      metrics:
        - data/metrics/download@${key}.json

  questions:
    foreach: ${questions}
    do:
      cmd: python -m stages.questions
      deps:
        - data/watched/questions@${key}.json
        - data/prepared
        - data/downloads
        - data/run/ingest/images/index.parquet
        - data/watched/library.json
        - stages/questions.py
        - visgain/data
        - visgain/evaluation
      params:
        - questions.${key}
      outs:
        - data/run/questions/${key}
      metrics:
        - data/metrics/questions@${key}.json

  generate_base:
    cmd: python -m stages.generate
    deps:
      - data/run/questions
      - data/watched/base_model.json
      - data/aligned
      - data/watched/library.json
      - stages/generate.py
      - visgain/data/blur.py
      - visgain/data/fields.py
      - visgain/data/images.py
      - visgain/data/layouts.py
      - visgain/data/records.py
      - visgain/data/shards.py
      - visgain/decoding
      - visgain/evaluation/generate.py
      - visgain/models
    params: [model, train.model, train.revision, train.template, train.image_options, questions, generate]
    outs: [data/run/answers/base.parquet]
    metrics:
      - data/metrics/generate_base.json

  generate:
    foreach: ${run_arms}
    do:
      cmd: python -m stages.generate
      deps:
        - data/run/models/${item}
        - data/run/questions
        - data/watched/library.json
        - stages/generate.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/data/shards.py
        - visgain/decoding
        - visgain/evaluation/generate.py
        - visgain/models
      params: [model, questions, generate]
      outs:
        - data/run/answers/${item}.parquet
      metrics:
        - data/metrics/generate@${item}.json

  decode:
    foreach: ${decode}
    do:
      cmd: python -m stages.generate
      deps:
        - data/run/models/${item.arm}
        - data/run/questions
        - data/watched/library.json
        - stages/generate.py
        - visgain/data/blur.py
        - visgain/data/fields.py
        - visgain/data/images.py
        - visgain/data/layouts.py
        - visgain/data/records.py
        - visgain/data/shards.py
        - visgain/decoding
        - visgain/evaluation/generate.py
        - visgain/models
      params:
        - model
        - questions
        - generate
        - decode.${key}
      outs:
        - data/run/answers/${key}.parquet
      metrics:
        - data/metrics/decode@${key}.json

  grade:
    cmd: python -m stages.grade
    deps:
      - data/run/answers
      - data/run/questions
      - data/watched/grade.json
      - data/prepared
      - data/downloads
      - data/watched/library.json
      - stages/grade.py
      - visgain/data
      - visgain/evaluation
    params: [grade, run_arms, questions]
    outs: [data/run/grades.json, data/run/graded]
    metrics:
      - data/metrics/grade.json

  attention:
    foreach: ${analyse.attention}
    do:
      cmd: python -m stages.attention
      deps:
        - data/run/models
        - data/run/questions
        - data/watched/base_model.json
        - data/aligned
        - data/watched/library.json
        - stages/attention.py
        - visgain/analysis
        - visgain/reporting
        - visgain/data
        - visgain/decoding
        - visgain/evaluation/generate.py
        - visgain/models
      params:
        - analyse.attention.${key}
        - model
        - train
        - run_arms
      outs:
        - data/run/analyses/attention@${key}.json
      plots:
        - data/run/analyses/attention@${key}.svg
      metrics:
        - data/metrics/attention@${key}.json

  distribution:
    foreach: ${analyse.distribution}
    do:
      cmd: python -m stages.distribution
      deps:
        - data/run/ingest/records.parquet
        - data/run/scores.parquet
        - data/run/questions
        - data/watched/distribution@${key}.json
        - data/prepared
        - data/watched/tune.json
        - data/tuned
        - data/watched/library.json
        - stages/distribution.py
        - visgain/analysis
        - visgain/reporting
        - visgain/data
        - visgain/evaluation
        - visgain/models
        - visgain/recipes
        - visgain/scoring
      params:
        - analyse.distribution.${key}
        - model
        - blur
        - score
      outs:
        - data/run/analyses/distribution@${key}.json
      plots:
        - data/run/analyses/distribution@${key}.svg
      metrics:
        - data/metrics/distribution@${key}.json

  faith:
    foreach: ${analyse.faith}
    do:
      cmd: python -m stages.faith
      deps:
        - data/run/grades.json
        - data/watched/library.json
        - stages/faith.py
        - visgain/analysis
        - visgain/reporting
      params:
        - analyse.faith.${key}
      outs:
        - data/run/analyses/faith@${key}.json
      plots:
        - data/run/analyses/faith@${key}.svg
      metrics:
        - data/metrics/faith@${key}.json

  swap:
    foreach: ${analyse.swap}
    do:
      cmd: python -m stages.swap
      deps:
        - data/watched/swap@${key}.json
        - data/watched/model.json
        - data/aligned
        - data/prepared
        - data/watched/tune.json
        - data/tuned
        - data/watched/library.json
        - stages/swap.py
        - visgain/analysis
        - visgain/reporting
        - visgain/data
        - visgain/models
        - visgain/scoring
      params:
        - analyse.swap.${key}
        - model
        - blur
        - score.reference
      outs:
        - data/run/analyses/swap@${key}.json
      plots:
        - data/run/analyses/swap@${key}.svg
      metrics:
        - data/metrics/swap@${key}.json

  planted:
    foreach: ${analyse.planted}
    do:
      cmd: python -m stages.planted
      deps:
        - data/run/ingest
        - data/run/scores.parquet
        - data/watched/planted@${key}.json
        - data/watched/library.json
        - stages/planted.py
        - visgain/analysis
        - visgain/reporting
        - visgain/data
        - visgain/evaluation/counts.py
        - visgain/evaluation/vocabulary.py
        - visgain/models
        - visgain/recipes/conversations.py
      params:
        - analyse.planted.${key}
        - grade.resamples
        - grade.seed
      outs:
        - data/run/analyses/planted@${key}.json
      plots:
        - data/run/analyses/planted@${key}.svg
      metrics:
        - data/metrics/planted@${key}.json

  report:
    cmd: python -m stages.report
    deps:
      - data/run/ingest
      - data/run/scores.parquet
      - data/run/rejected.parquet
      - data/run/selections
      - data/run/masks
      - data/run/models
      - data/run/grades.json
      - data/run/analyses
      - data/watched/analyses.json
      - data/watched/library.json
      - stages/report.py
      - visgain/data
      - visgain/models
      - visgain/reporting
      - visgain/selection
    params: [report, run_arms]
    outs: [data/run/report.html, data/run/results.md, data/plots]
    metrics:
      - data/metrics/report.json

plots:
  - data/plots/vig.csv: {x: vig, y: records, title: Records by VIG}
  - data/plots/loss: {x: step, y: loss}
  - data/plots/results: {template: bar_horizontal, x: value, y: arm}
