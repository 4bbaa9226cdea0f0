_target_: specloop.Adaptive
memory: 2000  # steps over which a measurement fades
