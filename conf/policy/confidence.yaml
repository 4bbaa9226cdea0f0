_target_: specloop.Confidence
memory: 2000  # steps over which a measurement of tokens/s fades
