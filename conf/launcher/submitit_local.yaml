# @package _global_
# +launcher=submitit_local: a process for each job on this machine, with its own GPU and cores, and its own log files.
# The logs are in .submitit/ in the sweep's folder. All processes start at once, so prefer joblib for a long sweep.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  callbacks:
    placement:
      _target_: specloop.cli.placement.Placement
      jobs: 2  # how many jobs run at a time, while the others wait
  launcher:
    timeout_min: 10080  # a job's waiting counts against this
