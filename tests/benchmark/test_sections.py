"""The benchmark's sections at their small size, on the simulated CUDA device. No time is judged."""

import re
from pathlib import Path

import pytest
import torch

import specloop
from experiments.gpu import ops, pairs
from experiments.gpu.bench import Bench
from experiments.gpu.sizes import SIZES
from experiments.gpu.synthetic import SyntheticAcceptance
from specloop.engine import Treatment
from tests.models import tiny_target

SMALL = SIZES["small"]


def test_every_timed_op_is_one_that_the_engine_uses(tmp_path):
    source = "\n".join(path.read_text() for path in Path(specloop.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"(?<![`\w])\w+", source))  # a docstring's mention, in backticks, is no use
    timed = {call.func.__name__ for call in ops.op_calls(Bench(SMALL, "cpu", 1, 2, tmp_path), 1).values()}
    assert len(timed) > 15 and timed <= used
    assert not used & {"tree_attention", "compact_kv", "tree_ancestry"}


def test_the_weights_of_a_step_are_those_of_transformers_model(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = SIZES["8b"].model._replace(layers=3)
    with torch.device("meta"):
        folder = Bench(SMALL, "cpu", 1, 2, tmp_path).model_folder(shape)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    matrices = [layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert shape.dense_weights == sum(matrices)


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_acceptance_is_as_set(accepted):
    parts = dict(drafter=specloop.Eagle3(load_format="dummy"), verifier=SyntheticAcceptance(accepted))
    engine = specloop.Engine(tiny_target(), tree=specloop.Chain(depth=4), **parts)
    (output,) = engine.generate([[1, 2, 3]], max_new_tokens=6 + accepted + 1)
    assert output.accepted_per_step[:2] == [accepted] * 2
    assert output.proposed_per_step[:2] == [4, 4]


@pytest.mark.parametrize(("emitted", "settings"), [(2, {}), (1, {"max_kv_tokens": 20})], ids=["tokens", "batch"])
def test_a_step_is_not_timed_unless_the_whole_batch_gives_what_was_set(emitted, settings):
    side = pairs.Side(specloop.Engine(tiny_target(), batch_size=2, **settings), emitted)
    with pytest.raises(RuntimeError, match=f"each step should give 2 × {emitted} tokens"):
        pairs.step_seconds(side, [[1], [2]], steps=2)


def test_early_requests_last_until_the_last_prompt_is_read(tmp_path):
    bench = Bench(SMALL, "cpu", 1, 4, tmp_path)
    with pairs.engine_pair(bench, bench.target, batch_size=4, max_num_tokens=40) as sides:
        for side in sides:
            assert len(list(pairs.whole_steps(side, bench.prompts([3, 90, 90, 90]), 5))) == 5


@pytest.mark.parametrize("fault", [{"capture_failure": "a wait"}, {"waited_for_memory": True}, {"eager_launches": 1}])
def test_sides_that_were_not_treated_alike_have_no_ratio(fault):
    assert pairs._ratio_cell([1.0, 1.2, 1.3], Treatment(), Treatment()) == "1.20 (1.00 to 1.30)"
    assert pairs._ratio_cell([1.0], Treatment(), Treatment(**fault)).startswith("none, since")
