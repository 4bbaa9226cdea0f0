"""Decoding against a recording of the target, with no forward pass of it.

Under `match` the output does not depend on the drafter. So the text and its features say all that the target would:
the real step runs, and only the target and the verifier are played back. A drafter gets no logits, and the features
of accepted nodes alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.engine import Engine, Output, Request
from specloop.rollouts.replay_guards import NanGuard, ReplayError, needs_nan_guard
from specloop.target import Block, ModelState, Target, TargetOutput
from specloop.verifiers import Match

_NO_STATE = "a rollout lacks the target's KV cache, which this drafter reads; use eval.mode=live"


class Recording(NamedTuple):
    """`tokens` [n] are the prompt and the answer, and `features` [n - 1, taps * H] the drafter's taps at them."""

    request: Request
    tokens: Tensor
    features: Tensor

    @classmethod
    def read(cls, target: Target, request: Request, answer: Sequence[int], taps: Sequence[int]) -> "Recording":
        """Record an answer. With taps, this takes one teacher-forced pass of the target."""
        tokens = torch.tensor([*request.prompt_ids, *answer])
        features = target.read(tokens[:-1], taps).features if taps else None
        return cls(request, tokens, torch.zeros(len(tokens) - 1, 0) if features is None else features[0].cpu())


@torch.inference_mode()
def replay(engine: Engine, recordings: Sequence[Recording], *, batch_size: int | None = None) -> list[Output]:
    """The outputs, with their counts, that the engine would give under `Match` for the recorded requests."""
    if not recordings:
        return []
    playback, drafter = _Playback(engine.target, recordings), engine.drafter
    if drafter is not None and needs_nan_guard(drafter):
        drafter = NanGuard(drafter, engine.target.vocab_size, engine.target.dtype)
    player = engine.variant(
        scorer=playback,
        verifier=playback,
        drafter=drafter,
        batch_size=batch_size or engine.config.batch_size,
        **dict.fromkeys(("policy", "max_concurrency", "max_kv_tokens")),
        **dict.fromkeys(("graphs", "overlap"), False),
    )
    outputs = player.run([recording.request for recording in recordings]).outputs
    return [
        replace(output, time_to_first_token=None, time_per_token=None, accepted_past_stop=None) for output in outputs
    ]


class _NoState(ModelState):
    pools = ()

    def __init__(self) -> None: ...

    def __getitem__(self, layer: int) -> NoReturn:
        raise ReplayError(_NO_STATE)

    def __getattr__(self, name: str) -> NoReturn:
        raise ReplayError(_NO_STATE)


class _Playback(Match):
    """Stands in for both the target and the verifier."""

    capturable = True
    reads_packed_prompts = False

    def __init__(self, target: Target, recordings: Sequence[Recording]) -> None:
        self.vocab_size, self.eos_ids, self._dtype = target.vocab_size, target.eos_ids, target.dtype
        self._streams = torch.tensor([recording.request.stream for recording in recordings], device=target.device)
        self._bounds = self._streams.new_tensor([0, *accumulate(len(each.features) for each in recordings)])
        self._following = torch.cat([recording.tokens[1:] for recording in recordings]).to(target.device)
        self._features = torch.cat([recording.features for recording in recordings]).to(target.device)
        # Nothing reads the logits' values, but penalties and grammars index them by token.
        indexed = any(each.request.sampling.penalises or each.request.sampling.guide for each in recordings)
        self._width = target.vocab_size if indexed else 1

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState:
        self._sequences = sequences
        return _NoState()

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        outputs = []
        for block in blocks:
            features = self._features[self._entries(block.positions, block.first_row)].to(self._dtype)
            logits = features.new_zeros(*(block.tokens if block.scored is None else block.scored).shape, self._width)
            outputs.append(TargetOutput(logits, features if taps else None))
        return outputs

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        choices = self._following[self._entries(sequences.lengths[:, None] - 1 + depths, sequences.first_row)]
        return Verdict(*specloop_kernels.walk_tree(choices, tree.tokens, tree.parents, backend=sequences.backend))

    def _entries(self, positions: Tensor, first_row: int) -> Tensor:
        """A row's stream names its recording. Positions past the end follow an EOS, and are never kept."""
        streams = self._sequences.params.stream[first_row : first_row + len(positions), None]
        recording = (streams == self._streams).int().argmax(1, keepdim=True)
        return (self._bounds[recording] + positions).minimum(self._bounds[recording + 1] - 1)
