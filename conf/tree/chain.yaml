_target_: specloop.Chain
depth: null  # draft tokens per step. Default: 4, or a block drafter's whole block
