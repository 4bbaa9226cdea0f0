_target_: specloop.LayerSkip
layers: null  # those that it keeps: the first and last quarter, and every second one between
greedy: false  # true: draft the likeliest tokens even for a sampled request
