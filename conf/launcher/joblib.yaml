# @package _global_
# +launcher=joblib: worker processes on this machine, each with its own GPU and cores.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  callbacks:
    placement:
      _target_: specloop.cli.placement.Placement
      jobs: 2  # at a time
  launcher:
    n_jobs: ${hydra.callbacks.placement.jobs}
    batch_size: "1"
