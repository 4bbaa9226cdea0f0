defaults:
  - _self_
  - target: smollm2_135m
  - drafter: ngram
  - tree: chain
  - verifier: match
  - sampling: default
  - data: default
  - engine: default
  - logger: wandb
  - experiment: null

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_sweep
  job:
    name: specloop
  job_logging:
    root:
      level: WARNING  # the hub client logs every request at INFO
  help:
    app_name: specloop
    header: Decode speculatively, compare with plain decoding, and report.
