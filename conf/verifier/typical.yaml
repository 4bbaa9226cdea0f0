# Lossy.
_target_: specloop.Typical
epsilon: 0.09
delta: 0.3
