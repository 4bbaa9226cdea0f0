import pytest
import torch

from specloop.target import Block, FlatBlock


@pytest.mark.parametrize("context", [None, 8], ids=["trimmed", "static"])
@pytest.mark.parametrize("share_skipped", [0, 0.5, 1])
def test_pick_takes_each_tokens_column_from_its_own_row(context, share_skipped):
    generator = torch.Generator().manual_seed(0)
    skipped = torch.rand(3, 4, generator=generator) < share_skipped
    table, columns = torch.rand(5, 6, 2, generator=generator), torch.randint(-1, 6, (3, 4), generator=generator)
    flat = FlatBlock(Block.text(-skipped.long(), torch.tensor([0, 1, 2]), context=context))
    expected = table[torch.arange(3)[:, None], columns]
    assert flat.pick(table, columns).equal(expected.flatten(0, 1) if context else expected[~skipped])
