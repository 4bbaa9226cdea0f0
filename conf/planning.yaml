defaults:
  - config  # the main job's groups and overrides
  - _self_

planning:
  depth: 6  # of the deepest chain or tree to try, if the drafter allows it
  width: 4  # the most children of one node
  nodes: [4, 8, 16]  # budgets for static trees, the root included
  batch_sizes: null  # [1, 2, 4, 8]; for a projection, the powers of two up to 128
  repeats: 7  # timings of each kind of step
  remeasure: false  # true: ignore the stored costs

  # A projection takes the place of all the above but batch_sizes.
  device: null  # a GPU to project for, such as h100_sxm, or a list of them
  engine: null  # vllm, sglang or trtllm
  model: null  # a hub id, or a folder that has config.json: target.name
  acceptance_length: null  # one that holds for that model. It gives a speed-up
  replay: false  # true: load the target, and follow the drafter's replayed steps
  prompt_tokens: null  # without a replay: 128
  new_tokens: null  # without a replay: 512
  overlap: true  # whether the engine's host work overlaps the GPU's in a speculative step
  tensor_parallel: 1
  quantization: null  # fp8, fp8_static, fp8_block or bfloat16: what the model's config states
  kv_dtype: bfloat16  # or fp8

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_plan
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_plan_sweep
  job:
    name: planning
  hydra_logging:
    formatters:
      simple: {class: specloop.cli.narration.WrappedLines, format: "%(message)s"}
  help:
    app_name: specloop.planning
    header: Predict the speed-up of each depth, tree and batch size, from a replay and this device's step costs; or project it for a named GPU.
