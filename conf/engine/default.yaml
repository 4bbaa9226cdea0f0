_target_: specloop.Engine
batch_size: 1
max_num_tokens: 1024  # the token budget of a forward pass
max_concurrency: null  # with more requests than this in flight, nothing is drafted
backend: auto  # triton or torch
graphs: auto  # CUDA graphs: on a GPU, unless false
overlap: auto  # launch a step before the last is read: on a GPU, unless true or false
