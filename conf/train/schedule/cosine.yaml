_target_: specloop.training.CosineSchedule
warmup: 0.03  # a share of the steps
final: 0.0  # a share of the peak rate
