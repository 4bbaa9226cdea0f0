"""DFlash 2's network, and the keys of its checkpoints."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from specloop.drafters.batch import TrainingBatch
from specloop.drafters.dflash import DFlashHead, Slot
from specloop.drafters.picking import Level, Scores
from specloop.errors import SpecloopError, require_int, require_number


class BlockConvolution(nn.Module):
    """Two causal convolutions along a block, before and after a sublayer. They start as the identity.

    Each token adds its own offsets to their kernels, one for each tap and group of channels.
    """

    def __init__(self, width: int, *, taps: int, group_size: int, block_size: int) -> None:
        super().__init__()
        self._group_size, self._block_size = group_size, block_size
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, width).index_fill_(1, torch.tensor(0), 1))
        self.kernel_projection = nn.Linear(width, 2 * taps * width // group_size, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, x: Tensor, offsets: Tensor, side: int) -> Tensor:
        """[b, t, H] of blocks laid end to end, and `kernel_projection` of the sublayer's input -> [b, t, H]"""
        base = self.base_kernel[side].unflatten(1, (-1, self._group_size))
        kernels = (base + offsets.unflatten(2, (2, len(base), -1))[:, :, side, :, :, None]).flatten(3)
        slots = torch.arange(x.shape[1], device=x.device)[:, None] % self._block_size
        output = kernels[:, :, 0] * x
        for tap in range(1, len(base)):
            output = output + kernels[:, :, tap] * x.roll(tap, dims=1).where(slots >= tap, 0)
        return output


class CandidateSelector(nn.Module):
    """A bilinear score of a token given the one before, gated by the slot's state. Its tables take the target's ids."""

    def __init__(self, vocab_size: int, width: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(0.1 * torch.randn(vocab_size, rank))
        self.successor_codebook = nn.Parameter(0.1 * torch.randn(vocab_size, rank))
        self.hidden_projection = nn.Linear(width, rank, bias=False)

    def forward(self, states: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """[R, H], [R, n] and [R, K] -> [R, n, K]"""
        context = embedding(previous, self.predecessor_codebook) * self.hidden_projection(states)[:, None]
        return context @ embedding(candidates, self.successor_codebook).mT


class DFlash2Head(DFlashHead):
    """DFlash 2's network, to subclass for `drafter.head`."""

    family = "dflash2"
    architectures: ClassVar = dict.fromkeys(["specforge", "speculators"], "DFlash2DraftModel")
    defaults: ClassVar = dict(conv_kernel_size=2, conv_group_size=16, selector_rank=256, selector_top_k=16) | dict(
        output_multiplier=1, final_logit_softcapping=0
    )
    assumed: ClassVar = {"sliding_window_non_causal": True}
    others_read_reduced = False

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "DFlash2" in str(config.get("architectures"))

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        options, width = self.options, self.config.hidden_size
        for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
            require_int(key, options[key], 1)
        for key in ("output_multiplier", "final_logit_softcapping"):
            require_number(key, options[key], 0, math.inf, "0 or more")
        if width % options["conv_group_size"]:
            raise SpecloopError(f"conv_group_size, {options['conv_group_size']}, does not divide the width, {width}")
        sizes = dict(
            taps=options["conv_kernel_size"], group_size=options["conv_group_size"], block_size=self.block_size
        )
        for layer in self.layers:
            layer.attention_conv, layer.mlp_conv = BlockConvolution(width, **sizes), BlockConvolution(width, **sizes)
        self.candidate_selector = CandidateSelector(self.config.vocab_size, width, options["selector_rank"])

    def run_layer(self, layer: Any, states: Tensor, **context: Any) -> Tensor:
        for norm, convolution, sublayer in (
            (layer.input_layernorm, layer.attention_conv, lambda x: layer.self_attn(x, **context)[0]),
            (layer.post_attention_layernorm, layer.mlp_conv, layer.mlp),
        ):
            normed = norm(states)
            offsets = convolution.kernel_projection(normed)
            states = states + convolution(sublayer(convolution(normed, offsets, 0)), offsets, 1)
        return states

    def logits(self, states: Tensor) -> Tensor:
        logits, factor = super().logits(states), self.options["output_multiplier"]
        cap = self.options["final_logit_softcapping"]
        logits = logits if factor == 1 else logits * factor
        return (logits / cap).tanh() * cap if cap else logits

    def scorer(self, states: Tensor) -> Callable[[Level], Scores]:
        plain, ids = self._candidates(self.logits(states))
        ids = self._target_ids(ids)

        def score(level: Level) -> Scores:
            own, previous = states[:, level.depth], level.tree.tokens[:, level.nodes].clamp(min=0)
            logits = plain[:, level.depth, None] + self.candidate_selector(own, previous, ids[:, level.depth])
            return Scores(logits, ids=ids[:, level.depth, None], states=own[:, None])

        return score

    def losses(self, batch: TrainingBatch, slots: Sequence[Slot]) -> Iterator[Tensor]:
        """Each depth's loss, as the speculators package computes it.

        If the target's token is not among the candidates, it replaces the weakest candidate.
        """
        for slot in slots:
            which: dict[str, Any] = dict(depth=slot.depth, rows=slot.rows, vocabulary=self.vocabulary)
            states = batch.select(slot.states, slot.used)
            logits = self.logits(states)
            wanted = batch.target_logits(**which).argmax(1)
            _, ids = self._candidates(logits)
            ids[:, -1] = torch.where((ids == wanted[:, None]).any(1), ids[:, -1], wanted)
            previous = batch.select(slot.previous, slot.used)
            selected = self.candidate_selector(states, previous[:, None], self._target_ids(ids))
            scores = logits.gather(1, ids) + selected[:, 0]
            labels = (ids == wanted[:, None]).int().argmax(1)
            yield batch.distil(logits, **which) + cross_entropy(scores, labels, reduction="sum")

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.detach().topk(min(self.options["selector_top_k"], logits.shape[-1]))

    def _target_ids(self, ids: Tensor) -> Tensor:
        return self.vocabulary.ids[ids] if self.vocabulary else ids
