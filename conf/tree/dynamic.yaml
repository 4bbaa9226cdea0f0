_target_: specloop.DynamicTree
nodes: 8  # with the root
depth: 4
top_k: 4  # the nodes expanded on each level, and the children of each
keep_above: 0.0  # drops a node whose path has a lower draft probability
expand_above: 0.0  # and such a node gets no children
