defaults:
  - _self_
  - target: smollm2_135m
  - drafter: ngram
  - tree: chain
  - verifier: match
  - policy: none
  - sampling: default
  - data: default
  - engine: default
  - train: default
  - eval: default
  - parallel: default
  - logger: wandb
  - experiment: null

cache_dir: null  # where rollouts are kept: by default ~/.cache/specloop
profile: false  # also write trace.json, a torch.profiler trace of the first prompts

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  job:
    name: specloop
  job_logging:
    root:
      level: WARNING  # the hub client logs every request at INFO
  hydra_logging:
    formatters:
      simple: {class: specloop.cli.narration.WrappedLines, format: "%(message)s"}
    loggers:
      alembic: {level: WARNING}  # Optuna's storage lists its plugins at INFO
  help:
    app_name: specloop
    header: Train a drafter if it needs it, decode speculatively, compare with plain decoding, and report.
