"""The GPU presets, with a stored head in place of the published one."""

from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from specloop import Engine
from tests.checkpoints.setting import DFLASH, EAGLE3, EAGLE3_SPECULATORS, edited, serve_as_hub, stored_target
from tests.models import reference


@pytest.mark.parametrize(
    ("preset", "sample", "changes"),
    [
        ("llama31_8b_eagle3", EAGLE3, {}),
        ("qwen3_8b_eagle3", EAGLE3_SPECULATORS, {}),
        ("qwen3_8b_dflash", DFLASH, {"block_size": 16, "dflash_config.block_size": 16}),
    ],
)
def test_a_preset_decodes_with_the_head_that_it_names(monkeypatch, tmp_path, preset, sample, changes):
    with initialize_config_dir(str(Path(__file__).parents[2] / "conf"), version_base="1.3"):
        config = compose("config", [f"experiment={preset}"])
    serve_as_hub(monkeypatch, edited(sample, tmp_path, changes, foreign=True), config.drafter.checkpoint, "c0ffee")
    engine = Engine(stored_target(), drafter=instantiate(config.drafter), tree=instantiate(config.tree))
    (output,) = engine.generate([[3, 1]], max_new_tokens=18)
    assert output.token_ids == reference(stored_target().model, [3, 1], 18)
    assert output.proposed_per_step[0] == config.tree.depth
