_target_: specloop.Engine
batch_size: 1
max_num_tokens: 1024  # the token budget of a forward pass
max_concurrency: null  # with more requests than this in flight, nothing is drafted
max_length: null  # of prompt and output together; by default the target's context
max_kv_tokens: null  # the most that the lengths in flight sum to; by default, what memory holds
prefix_cache: true  # reuse what earlier requests computed for the same beginning
prefix_cache_bytes: null  # the most that it holds; by default a fifth of the KV budget, and on a CPU at most 4 GiB
backend: auto  # triton, native or torch
graphs: auto  # CUDA graphs: on a GPU, unless false
overlap: auto  # launch a step before the last is read: on a GPU, unless true or false
