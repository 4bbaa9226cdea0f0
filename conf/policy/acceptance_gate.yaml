_target_: specloop.AcceptanceGate
threshold: 0.1  # of accepted / proposed
window: 16  # steps
retry_after: 64  # steps; 0 stops for good
