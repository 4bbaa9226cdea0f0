_target_: specloop.Traversal
