_target_: specloop.LayerSkip
layers: null  # the layers to run. Default: the first and last quarter, and every second layer between
greedy: false  # true: draft the likeliest tokens even for a sampled request
