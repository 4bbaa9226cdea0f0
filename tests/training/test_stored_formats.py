"""Files of format 1, which every later release must open. They are never written again.

They come from 4 steps of examples/medusa.py at depth 1, on two texts and a Llama of width 8.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from specloop import TrainableDrafter
from specloop.rollouts.store import Store
from specloop.rollouts.text import Text
from specloop.training import Muon
from specloop.training.state import TrainingState

SAMPLES = Path(__file__).parent / "fixtures/format_1"


class Layers(TrainableDrafter):
    loss = propose = None

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8)])


def test_rollouts():
    answers, features = SAMPLES / "shard.answers.safetensors", SAMPLES / "shard.tap2.safetensors"
    assert Store.has(answers) and Store.has(features)
    stored = {name: tensor.tolist() for name, tensor in Store.read(answers).items()}
    assert stored == {"lengths": [3, 3], "tokens": [8, 8, 8, 9, 8, 8]}
    (second,) = Text(torch.zeros(6), torch.zeros(6), {2: features}, offset=4).features(None, [2])
    assert second.shape == (5, 8) and second[:, 0].tolist() == [0.220703125, 2.078125, 1.40625, 1.8671875, 1.9921875]


def test_a_training_state_and_its_export():
    path, drafter = SAMPLES / "training_state.pt", Layers()
    progress = TrainingState.resume(path, torch.load(path)["recipe"])
    assert (progress.step, progress.best["step"], len(progress.history)) == (4, 2, 2)
    optimizer = Muon(drafter.parameters())
    optimizer.load_state_dict(progress.optimizer)
    assert float(optimizer.state[drafter.layers[0].weight]["velocity"][0, 0]) == pytest.approx(0.0070751086)
    drafter.load_state_dict(progress.weights)
    drafter.load(SAMPLES / "drafter")
    torch.testing.assert_close(drafter.state_dict(), progress.best_weights, rtol=0, atol=0)
    assert drafter.layers[0].bias[:2].tolist() == pytest.approx([0.1971042156, -0.0528490394])
