_target_: specloop.AcceptanceGate
threshold: 0.1  # stop drafting when the acceptance rate, accepted / proposed, falls below this
window: 16  # the steps over which that rate is averaged
retry_after: 64  # the steps until drafting starts again; 0 is never
