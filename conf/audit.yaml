defaults:
  - verifier: match
  - drafter: draft_model  # the audit's own, with no download
  - tree: chain
  - policy: none
  - sampling: default
  - _self_

sampling:  # a rule that ignores either setting is caught
  temperature: 0.8
  top_p: 0.9

audit:
  samples: 30000
  length: null  # tokens in a sequence: 6, or as many as the tree's depth needs, up to 9
  alpha: 1.0e-4  # about how often a lossless rule is called biased
  backend: auto
  device: cpu

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_audit
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_audit_sweep
  job:
    name: audit
  job_logging:
    root:
      level: WARNING
  hydra_logging:
    formatters:
      simple: {class: specloop.cli.narration.WrappedLines, format: "%(message)s"}
  help:
    app_name: specloop.audit
    header: "Test whether a verifier keeps the target's distribution. Exit status: 0 lossless, 1 biased, 2 could not run."
