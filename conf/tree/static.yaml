_target_: specloop.StaticTree
choices: [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [0, 0, 0, 0]]  # [0, 1] is the second-best child of the best first token
depth: null  # drops deeper choices
