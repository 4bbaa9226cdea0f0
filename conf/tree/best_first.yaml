_target_: specloop.BestFirstTree
nodes: 16  # including the root
depth: 5
beam: 8  # the most nodes of a level that get children; a block drafter has no such limit
