# @package _global_
# +launcher=submitit_local: a process for each job on this machine, with its own GPU and cores, and its own log files.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  callbacks:
    placement:
      _target_: specloop.cli.placement.Placement
      jobs: 2  # at a time; all start at once, and the others wait
  launcher:
    timeout_min: 10080  # the wait counts
