"""The main job through the GPU's own branches: train, export and evaluate."""

import pytest

from tests.cli.test_training import BRIEF


@pytest.mark.parametrize(
    "overrides",
    [
        ["drafter=eagle3", "drafter.vocab_size=100", "tree.depth=2"],
        ["drafter=mtp", "train/optimizer=adamw", "target.dtype=bfloat16", "tree=dynamic"],
        ["drafter=dflash", "drafter.vocab_size=100", "tree=static", "train.data.features=recompute"],
    ],
    ids=["eagle3", "mtp", "dflash"],
)
@pytest.mark.sample(1)
def test_one_command_trains_exports_and_evaluates(run, simulated_gpu, overrides):
    trained = run(*overrides, *BRIEF)
    results, counts = trained.results, simulated_gpu.counts
    assert results["training"]["texts"] == 8 and results["notes"] == []
    assert results["metrics"]["identical_fraction"] == 1 and results["metrics"]["speedup"] is not None
    assert counts.replays > counts.captures > 0 and counts.variants > 0
    loaded = run(*overrides, *BRIEF, f"drafter.checkpoint={trained.path / 'drafter'}", "eval.mode=replay")
    assert loaded.results["training"] is None
    for ours, theirs in zip(loaded.outputs, trained.outputs, strict=True):
        assert (ours["token_ids"], ours["accepted_per_step"]) == (theirs["token_ids"], theirs["accepted_per_step"])
