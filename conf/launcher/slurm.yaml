# @package _global_
# +launcher=slurm: one Slurm job array, with a GPU for each job.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    partition: null
    gpus_per_node: 1  # null: CPUs alone
    cpus_per_task: 8
    mem_gb: 64
    timeout_min: 240
    max_num_timeout: 3  # a job that runs out of time is queued again, and carries on in its folder
    array_parallelism: 16
    setup:
      - export OMP_NUM_THREADS=${hydra.launcher.cpus_per_task}
