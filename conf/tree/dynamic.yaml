_target_: specloop.DynamicTree
nodes: 8  # including the root
depth: 4
top_k: 4  # on each level, this many nodes get this many children each
keep_above: 0.0  # drops a node whose path has a lower draft probability
expand_above: 0.0  # a node whose path has a lower draft probability gets no children
