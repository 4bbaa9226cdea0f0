# @package _global_
# +launcher=joblib: worker processes on this machine, each with its own GPU and cores.
# Linux pins a worker to its cores. On other systems, only the number of its threads is limited.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  callbacks:
    placement:
      _target_: specloop.cli.placement.Placement
      jobs: 2  # how many jobs run at a time: at most the number of visible GPUs, or of CPUs
  launcher:
    n_jobs: ${hydra.callbacks.placement.jobs}
    batch_size: "1"
