# Under torchrun, whose world size must be pipeline × tensor × data.
pipeline: 1  # stages, each with a run of the target's layers
tensor: 1  # shards of each stage
data: 1  # copies of the target, which share out rollouts, training and evaluation
timeout: 600  # seconds that a rank waits for another
