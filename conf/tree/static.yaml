_target_: specloop.StaticTree
choices: [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [0, 0, 0, 0]]  # the ranks on the way to each node
depth: null  # drops deeper choices
