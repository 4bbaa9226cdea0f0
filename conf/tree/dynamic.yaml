_target_: specloop.DynamicTree
nodes: 8  # with the root
depth: 4
top_k: 4  # the nodes expanded on each level, and the children of each
