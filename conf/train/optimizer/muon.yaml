_target_: specloop.training.Muon
lr: 3.0e-3
momentum: 0.9
weight_decay: 0.1
