# @package _global_
# +launcher=ray: tasks on a running Ray cluster, with a GPU for each job.
defaults:
  - override /hydra/launcher: ray

hydra:
  mode: MULTIRUN
  launcher:
    ray:
      init:
        address: auto  # local: start Ray on this machine
        include_dashboard: false
        object_store_memory: null  # the launcher's own default is refused by a running cluster
      remote:
        num_gpus: 1
        num_cpus: 4
        max_calls: 1  # a new process for each job, which frees its GPU
