_target_: null  # always draft the whole tree
