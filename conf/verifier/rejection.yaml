_target_: specloop.Rejection
