"""How likely the target finds an output: the measure of what a lossy verifier gives up."""

from collections.abc import Sequence

import torch

from specloop.target import Block, Target

# Bounds on one forward pass, so that memory does not grow with the output's length times the vocabulary.
_MOST_TOKENS = 1024
_MOST_LOGITS = 2**24


@torch.inference_mode()
def log_likelihoods(target: Target, prompt_ids: Sequence[int], outputs: Sequence[Sequence[int]]) -> list[float]:
    """For each output, the sum over its tokens of ln p(token | prompt, earlier tokens).

    p is the softmax of the target's raw logits: no temperature, truncation, penalty or grammar. The prompt is read
    once, and equal outputs are scored once.
    """
    cache = target.new_cache(slots=1, positions=len(prompt_ids) + max(map(len, outputs), default=0))
    prompt = torch.tensor([prompt_ids], device=target.device)
    last = len(prompt_ids) - 1
    for start in range(0, last, _MOST_TOKENS):
        piece = prompt[:, start : min(start + _MOST_TOKENS, last)]
        target.forward(cache, [Block.prompt(piece, row=0, start=start, score_last=False)])
    rewind = cache.mark()

    size = min(max(_MOST_LOGITS // target.vocab_size, 1), _MOST_TOKENS)
    sums = dict.fromkeys(map(tuple, outputs), 0.0)
    for output in sums:
        rewind()
        text = prompt.new_tensor([prompt_ids[-1], *output])
        for start in range(0, len(output), size):
            stop = min(start + size, len(output))
            block = Block.text(text[None, start:stop], text.new_tensor([last + start]), context=last + stop)
            log_p = target.forward(cache, [block])[0].logits[0].double().log_softmax(1)
            sums[output] += float(log_p.gather(1, text[start + 1 : stop + 1, None]).sum())
    return [sums[tuple(output)] for output in outputs]
