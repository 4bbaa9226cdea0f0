_target_: specloop.BlockVerification
