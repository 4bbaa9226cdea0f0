_target_: specloop.training.Muon
lr: 6.0e-3  # chosen for hidden size 576 and a few hundred steps; lower it for a wider head or a longer run
momentum: 0.9
weight_decay: 0.1
