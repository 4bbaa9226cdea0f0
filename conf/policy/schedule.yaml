_target_: specloop.DepthSchedule
depths: [[4, 4], [8, 2], [32, 1]]  # pairs of [largest batch size, draft depth]; a larger batch drafts nothing
