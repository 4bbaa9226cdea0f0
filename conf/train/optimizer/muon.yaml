_target_: specloop.training.Muon
lr: 6.0e-3  # chosen for a head 576 wide and a few hundred steps; a wider head or a longer run wants less
momentum: 0.9
weight_decay: 0.1
