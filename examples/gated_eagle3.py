"""A changed Eagle3: a learned gate weighs the three taps at each token.

python -m specloop.train_eval drafter=eagle3 drafter.head=examples/gated_eagle3.py:GatedHead
"""

from typing import Any

from torch import Tensor, nn

import specloop


class GatedHead(specloop.Eagle3Head):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.gate = nn.Linear(self.fc.in_features, len(self.taps))

    def fuse(self, features: Tensor) -> Tensor:
        gates = 2 * self.gate(self.scaled(features)).sigmoid()
        return super().fuse((features.unflatten(-1, (len(self.taps), -1)) * gates[..., None]).flatten(-2))
