import pytest

from specloop_kernels import pack_bits
from tests.kernels import oracles
from tests.kernels.inputs import NODE_COUNTS, ints, random_trees, strided


@pytest.mark.parametrize("nodes", [*NODE_COUNTS, 4, 6, 10, 18, 130])
def test_matches_oracle(ops, nodes):
    _, parents = random_trees(3, nodes, 5)
    depths, visible = ops.tree_mask(strided(parents, 0))
    ancestors = pack_bits(visible)
    assert list(zip(depths.tolist(), ancestors.tolist(), strict=True)) == list(map(oracles.ancestry, parents.tolist()))


def test_an_empty_slot_sees_only_itself(ops):
    depths, visible = ops.tree_mask(ints([[-1, 0, -1, 1, 0]]))
    assert depths.tolist() == [[0, 1, 0, 2, 1]]
    assert pack_bits(visible).tolist() == [[[0b1], [0b11], [0b100], [0b1011], [0b10001]]]
