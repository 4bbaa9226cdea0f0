defaults:
  - config  # the main job's groups and overrides
  - _self_

planning:
  depth: 6  # of the deepest chain or tree to try, if the drafter allows it
  width: 4  # the most children of one node
  nodes: [4, 8, 16]  # budgets for static trees, the root included
  batch_sizes: [1, 2, 4, 8]
  repeats: 7  # timings of each kind of step
  remeasure: false  # true: ignore the stored costs

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_plan
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_plan_sweep
  job:
    name: planning
  help:
    app_name: specloop.planning
    header: Predict the speed-up of each depth, tree and batch size, from a replay and this device's step costs.
