"""Attention over the KV pool, and the pool's compaction.

The engine keeps keys and values in one pool, [layers, KV heads, entries, Dk + Dv]. Attention takes one layer of the
pool, and `compact_pool` takes all of it. Requests' ranges may lie in any order. The caller must give each request room
for its new tokens, because the kernels know only where the pool ends.

Tree attention and prefill attention share these properties:

- Queries, keys and values are read in place, so they may be slices of a merged QKV matmul.
- Dk and Dv may differ, and need not be powers of two.
- A program reads only the cached text that its queries can see: nothing before a window or a chunk.
- A new length or number of prompts compiles nothing. A new `scale`, `softcap` or limit compiles a new variant.
- bf16 and fp16 use tensor cores, and sum in fp32. fp32 is multiplied exactly, without TF32, and is not tuned.
- The torch references score the whole pool, and are meant for tests. The engine's torch back end uses SDPA.
"""
