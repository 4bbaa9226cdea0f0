"""A verifier as a Triton kernel: recursive rejection sampling. On a CPU it runs in Triton's interpreter.

python -m specloop.audit verifier=user verifier.fn=examples/triton_rejection.py:verify tree=static
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def verify(tokens, parents, p, q, seeds, last, token, ROWS: tl.constexpr, N: tl.constexpr, V: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ids = tl.arange(0, V)[None, :]
    seed, node = tl.load(seeds + row), tl.zeros_like(row)
    residual = tl.load(p + row * N * V + ids)
    for child in range(1, N):  # parents come first and siblings are in order, so one scan walks the tree
        slot = row * N + child
        drafted, draft = ids == tl.load(tokens + slot), tl.load(q + slot * V + ids)
        tried = tl.load(parents + slot) == node
        u = tl.rand(seed, tl.full(row.shape, child, tl.int32))
        accepted = tried & (tl.sum(tl.where(drafted, residual - u * draft, 0), 1, keep_dims=True) > 0)
        left = tl.maximum(residual - draft, 0)
        residual = tl.where(tried, left / tl.sum(left, 1, keep_dims=True), residual)
        residual = tl.where(accepted, tl.load(p + slot * V + ids), residual)
        node = tl.where(accepted, child, node)
    tl.store(last + row, node)
    tl.store(token + row, tl.argmax(residual / -tl.log(tl.rand(seed, N + ids)), 1, keep_dims=True))
