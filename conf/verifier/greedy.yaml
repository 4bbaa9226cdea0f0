_target_: specloop.Greedy
