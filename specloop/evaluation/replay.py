"""Decoding against a recording of the target, with no forward pass of it.

Under `match` the output does not depend on the drafter. So the text and its features say all that the target would:
the real step runs, and only the target and the verifier are played back. A drafter gets no logits, and the features
of accepted nodes alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import Engine, Output
from specloop.engine.launcher import Launcher
from specloop.engine.request import Request
from specloop.engine.scheduler import Scheduler
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch
from specloop.evaluation.trust import Watched, needs_watching
from specloop.target import Block, KVCache, Target, TargetOutput
from specloop.verifiers import Match


class Recording(NamedTuple):
    """`tokens` [n] are the prompt and the answer, and `features` [n - 1, taps * H] the drafter's taps at them."""

    request: Request
    tokens: Tensor
    features: Tensor

    @classmethod
    def read(cls, target: Target, request: Request, answer: Sequence[int], taps: Sequence[int]) -> "Recording":
        """With taps, this is one teacher-forced pass."""
        tokens = torch.tensor([*request.prompt_ids, *answer])
        features = target.read(tokens[:-1], taps).features if taps else None
        return cls(request, tokens, torch.zeros(len(tokens) - 1, 0) if features is None else features[0].cpu())


@torch.inference_mode()
def replay(engine: Engine, recordings: Sequence[Recording], *, batch_size: int | None = None) -> list[Output]:
    """The outputs, with their counts, that the engine would give under `Match` for the recorded requests."""
    if not recordings:
        return []
    target, requests = engine.target, [recording.request for recording in recordings]
    engine._make_ready([])
    slots = min(batch_size or engine.batch_size, len(requests))
    sequences = engine._new_sequences(slots, max(request.limit for request in requests))
    playback = _Playback(target, sequences, recordings)
    drafter = engine.drafter
    if drafter is not None and needs_watching(drafter):
        vars(drafter)["_allocated_for"] = sequences  # the stepper marks only the watch
        drafter = cast(Drafter, Watched(drafter, target.vocab_size, target.dtype))
    stepper = Stepper(cast(Target, playback), drafter, engine.tree, playback, sequences, Stopwatch(target.device))
    outputs = Scheduler(Launcher(stepper), max_num_tokens=engine.max_num_tokens).run(requests)
    return [replace(output, time_to_first_token=None, time_per_token=None) for output in outputs]


class _NoCache:
    def keep_path(self, *_arguments: object) -> None: ...

    def clear(self, row: int) -> None: ...


class _Playback(Match):
    """Stands in for both the target and the verifier."""

    def __init__(self, target: Target, sequences: Sequences, recordings: Sequence[Recording]) -> None:
        self._target, self._sequences = target, sequences
        self._streams = sequences.lengths.new_tensor([recording.request.stream for recording in recordings])
        self._bounds = sequences.lengths.new_tensor([0, *accumulate(len(each.features) for each in recordings)])
        self._following = torch.cat([recording.tokens[1:] for recording in recordings]).to(target.device)
        self._features = torch.cat([recording.features for recording in recordings]).to(target.device)
        # Nothing reads the logits' values, but penalties and grammars index them by token.
        indexed = any(each.request.sampling.penalises or each.request.sampling.guide for each in recordings)
        self._width = target.vocab_size if indexed else 1

    def __getattr__(self, name: str) -> object:
        return getattr(self._target, name)

    def new_cache(self, *, slots: int, positions: int) -> KVCache:
        return cast(KVCache, _NoCache())

    def forward(self, cache: KVCache, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        outputs = []
        for block in blocks:
            features = self._features[self._entries(block.positions, block.first_row)].to(self._target.dtype)
            logits = features.new_zeros(*(block.tokens if block.scored is None else block.scored).shape, self._width)
            outputs.append(TargetOutput(logits, features if taps else None))
        return outputs

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        choices = self._following[self._entries(sequences.lengths[:, None] - 1 + depths, 0)]
        return Verdict(*specloop_kernels.walk_tree(choices, tree.tokens, tree.parents, backend=sequences.backend))

    def _entries(self, positions: Tensor, first_row: int) -> Tensor:
        """A row's stream names its recording. Positions past the end follow an EOS, and are never kept."""
        streams = self._sequences.params.stream[first_row : first_row + len(positions), None]
        recording = (streams == self._streams).int().argmax(1, keepdim=True)
        return (self._bounds[recording] + positions).minimum(self._bounds[recording + 1] - 1)
