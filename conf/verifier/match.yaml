_target_: specloop.Match
