_target_: specloop.DepthSchedule
depths: [[4, 4], [8, 2], [32, 1]]  # [up to this batch size, this depth]; past the last, no drafts
