_target_: specloop.Chain
depth: null  # 4, or all that a block drafter drafts
