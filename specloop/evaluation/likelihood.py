"""Plain passes over a finished output, and how likely the target finds it: what a lossy verifier gives up."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from specloop.target import Block, ModelState, Target, TargetOutput

Forward = Callable[[ModelState, Sequence[Block]], list[TargetOutput]]

# Bounds on one forward pass, so that memory does not grow with the output's length times the vocabulary.
_MOST_TOKENS = 1024
_MOST_LOGITS = 2**24


class TeacherForcing:
    """Scores outputs of at most `longest` tokens after one prompt, which is read once.

    `forward` stands in for the target's own. `backend` is that of its cache.
    """

    @torch.inference_mode()
    def __init__(
        self,
        target: Target,
        prompt_ids: Sequence[int],
        longest: int,
        forward: Forward | None = None,
        backend: str = "auto",
    ) -> None:
        self._forward = forward or target.forward
        self._target, self._prompt = target, torch.tensor([prompt_ids], device=target.device)
        self._cache = target.new_cache(slots=1, positions=len(prompt_ids) + longest, backend=backend)
        last = len(prompt_ids) - 1
        for start in range(0, last, _MOST_TOKENS):
            chunk = self._prompt[:, start : min(start + _MOST_TOKENS, last)]
            self._forward(self._cache, [Block.prompt(chunk, row=0, start=start, score_last=False)])
        self._rewind = self._cache.mark()

    @torch.inference_mode()
    def logits(self, output: Sequence[int], most_tokens: int = _MOST_TOKENS) -> Iterator[tuple[slice, Tensor]]:
        """Chunk by chunk: which of the output's tokens, and the raw logits [n, V] that each was chosen from."""
        self._rewind()
        size = min(max(_MOST_LOGITS // self._target.vocab_size, 1), most_tokens)
        last = self._prompt.shape[1] - 1
        text = torch.cat([self._prompt[0, last:], self._prompt.new_tensor(output)])
        for start in range(0, len(output), size):
            stop = min(start + size, len(output))
            block = Block.text(text[None, start:stop], text.new_tensor([last + start]), context=last + stop)
            yield slice(start, stop), self._forward(self._cache, [block])[0].logits[0]


def log_likelihoods(target: Target, prompt_ids: Sequence[int], outputs: Sequence[Sequence[int]]) -> list[float]:
    """For each output, the sum over its tokens of ln p(token | prompt, earlier tokens).

    p is the softmax of the target's raw logits: no temperature, truncation, penalty or grammar. Equal outputs are
    scored once.
    """
    forcing = TeacherForcing(target, prompt_ids, max(map(len, outputs), default=0))
    sums = dict.fromkeys(map(tuple, outputs), 0.0)
    for output in sums:
        for span, logits in forcing.logits(output):
            chosen = torch.tensor(output[span], device=logits.device)[:, None]
            sums[output] += float(logits.double().log_softmax(1).gather(1, chosen).sum())
    return [sums[tuple(output)] for output in outputs]
