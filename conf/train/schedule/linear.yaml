_target_: specloop.training.LinearSchedule
warmup: 0.03  # the share of the steps that warm up
final: 0.0  # the last learning rate, as a share of the peak
