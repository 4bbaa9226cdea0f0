_target_: specloop.Chain
depth: 4
