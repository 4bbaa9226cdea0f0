_target_: specloop.Confidence
memory: 2000  # steps over which the choice between drafting and not drafting fades
