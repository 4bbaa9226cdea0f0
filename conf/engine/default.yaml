_target_: specloop.Engine
batch_size: 1  # the most requests that run at once
max_num_tokens: 1024  # the token budget of a forward pass
max_concurrency: null  # draft nothing while more requests than this are running
max_length: null  # the longest request, prompt and output together; null is the target's context
max_kv_tokens: null  # the limit on the total length of the running requests; null is what memory holds
prefix_cache: true  # reuse the KV of a prefix that an earlier request shares
prefix_cache_bytes: null  # the prefix cache's size; null is a fifth of the KV memory, and at most 4 GiB on a CPU
backend: auto  # triton, native or torch
graphs: auto  # replay each step as a CUDA graph; auto is true on a GPU
overlap: auto  # launch the next step before the current one is read; auto is true on a GPU
