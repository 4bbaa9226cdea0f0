# For torchrun. The number of ranks must equal pipeline × tensor × data.
pipeline: 1  # pipeline stages, each with consecutive layers
tensor: 1  # tensor-parallel shards of each stage
data: 1  # replicas of the target, which share rollouts, training and evaluation
timeout: 600  # seconds that a rank waits for another
