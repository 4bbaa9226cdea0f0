"""A trainable drafter, after Medusa: one small head for each depth, on the target's last hidden state.

python -m specloop.train_eval drafter=user drafter._target_=examples/medusa.py:Medusa tree.depth=3
"""

import torch
from torch import Tensor, nn

import specloop


class Medusa(specloop.TrainableDrafter):
    def attach(self, target: specloop.Target, shape: specloop.TreeShape) -> None:
        if not self.taps:
            self.taps = (target.layer_count,)
            self.lm_head = target.model.get_parameter("lm_head.weight").detach().float()
            width = self.lm_head.shape[1]
            self.layers = nn.ModuleList(nn.Linear(width, width, device=target.device) for _ in range(shape.depth))

    def logits(self, states: Tensor, depth: int) -> Tensor:
        return (states.float() + nn.functional.silu(self.layers[depth - 1](states.float()))) @ self.lm_head.T

    def loss(self, batch: specloop.TrainingBatch) -> Tensor:
        depths = range(1, len(self.layers) + 1)
        losses = [batch.distil(self.logits(batch.features[batch.rows(d)], d), depth=d) for d in depths]
        return torch.stack(losses).sum()

    def allocate(self, sequences: specloop.Sequences, shape: specloop.TreeShape) -> None:
        self.last = self.lm_head.new_zeros(len(sequences), 1, self.lm_head.shape[1])

    def observe_prompt(self, sequences: specloop.Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        assert features is not None
        self.last[rows] = features[:, -1:]

    def observe(self, sequences: specloop.Sequences, output: specloop.TargetOutput, verdict: specloop.Verdict) -> None:
        assert output.features is not None
        self.last[:] = output.features.take_along_dim(verdict.path.amax(1).clamp(min=0)[:, None, None], dim=1)

    def propose(self, sequences: specloop.Sequences, budget: specloop.Budget) -> specloop.DraftTree:
        return specloop.draft_tree(sequences, budget, lambda level: self.logits(self.last, level.depth + 1))
