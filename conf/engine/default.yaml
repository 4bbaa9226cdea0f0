_target_: specloop.Engine
batch_size: 1
max_num_tokens: 1024  # prompt tokens in one forward pass
backend: auto  # triton or torch
