# @package _global_
# +launcher=ray: tasks on a running Ray cluster, with a GPU for each job.
# Start the cluster with `ray start --head` on one machine, and `ray start --address=HEAD:6379` on the others.
#
# When Ray 2.61 starts, it contacts cloud metadata addresses, even with usage statistics off. To prevent that, create
# ~/ray_bootstrap_config.yaml with {} in it. A local Ray stays on loopback if you also set RAY_USAGE_STATS_ENABLED=0
# and RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0.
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
        num_gpus: 1  # set 0 where there is no GPU, or the jobs wait forever
        num_cpus: 4
        max_calls: 1  # a new process for each job, which frees its GPU
