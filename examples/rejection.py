"""A verifier in twenty lines: recursive rejection sampling.

python -m specloop.audit verifier=user verifier.fn=examples/rejection.py:verify
"""

import numpy as np

from specloop import RequestTree


def verify(tree: RequestTree, p: np.ndarray, q: np.ndarray, rng: np.random.Generator) -> tuple[list[int], int]:
    path = [0]
    residual, untried = p[0], tree.children(0)
    while untried:
        child = untried.pop(0)
        token = tree.tokens[child]
        if rng.random() * q[child, token] < residual[token]:
            path.append(child)
            residual, untried = p[child], tree.children(child)
        else:
            residual = np.maximum(residual - q[child], 0)
            residual /= residual.sum()
    return path, int(rng.choice(len(residual), p=residual))
