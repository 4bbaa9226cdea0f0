"""What a trainable drafter learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.masks import on_host, select, upload_mask
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.distillation import Answers, Distiller
from specloop.errors import SpecloopError
from specloop.target import ModelState, Target, TargetKV
from specloop.target.state import require_attention


class Statistics(NamedTuple):
    """Statistics of the training answers, which `TrainableDrafter.prepare` gets before the first step.

    token_counts  [V] int64: how often each token occurs.
    feature_rms   [taps * H]: the RMS of each channel of the hidden states that the drafter taps.
    output_rms    [H]: the same for the state that the target's `lm_head` reads.
    sample        a few thousand tokens [n], and the taps at them [n, taps * H], on the host; or None.
    """

    token_counts: Tensor
    feature_rms: Tensor
    output_rms: Tensor
    sample: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class TrainingBatch:
    """A batch of training texts, padded on the right.

    Row t stands for a decoding step whose root is token t + 1, with the target's hidden states known up to t.
    `distil` and `target_logits` need the target, so they work on the batches of training and of `from_tokens`.

    tokens      [B, T] int64; padding is 0.
    features    [B, T, taps * H]: the drafter's taps at each token; 0 at the last token and in the padding.
    supervised  [B, T] bool: the tokens of the answers.
    target_kv   a `TargetKV` for each of the drafter's `target_kv_layers`, by layer. Row t sees the keys up to t.
    """

    tokens: Tensor
    features: Tensor
    supervised: Tensor
    _answers: Answers | None = None
    target_kv: Mapping[int, TargetKV] = field(default_factory=dict, kw_only=True)

    @classmethod
    def from_tokens(
        cls,
        target: Target,
        tokens: Tensor,
        supervised: Tensor,
        *,
        taps: Sequence[int] = (),
        target_kv_layers: Sequence[int] = (),
    ) -> "TrainingBatch":
        """Build a training batch from token ids, to test a loss on.

        The target reads each text up to the end of its answer.

        `distil` then uses the default loss, `soft_ce` at temperature 1.
        """
        if tokens.ndim != 2 or supervised.shape != tokens.shape or supervised.dtype != torch.bool:
            raise SpecloopError("tokens must be [B, T], and supervised a bool tensor of the same shape")
        answer_mask = supervised.cpu()
        if answer_mask[:, 0].any() or not answer_mask.any(1).all():
            raise SpecloopError("each text needs an answer token, and its first token cannot be one")
        tokens = tokens.to(target.device)
        width = sum(map(target.feature_size, taps))
        features = tokens.new_zeros((*tokens.shape, width), dtype=torch.promote_types(target.dtype, torch.float32))
        target_kv = empty_target_kv(target, target_kv_layers, *tokens.shape)
        finals = []
        for row, is_answer in enumerate(answer_mask):
            known = int(is_answer.nonzero()[-1])
            output, state = target.read_with_state(tokens[row, :known], (*taps, target.layer_count))
            assert output.features is not None
            copy_target_kv(state, known, target_kv, row)
            features[row, :known] = output.features[0, :, :width]
            finals.append(select(output.features[0, :, width:], is_answer[1 : known + 1]))
        answers = Answers(Distiller(target, "soft_ce", 1.0, "auto"), tokens, answer_mask, torch.cat(finals))
        return cls(tokens, features, upload_mask(answer_mask, target.device), answers, target_kv=target_kv)

    def ahead(self, steps: int) -> Tensor:
        """[B, T]: the tokens shifted left, so that position t holds token t + `steps`."""
        return shifted(self.tokens, steps)

    def rows(self, depth: int) -> Tensor:
        """[B, T] bool: the positions t to train on at this depth, where token t + 1 + depth is part of an answer."""
        return upload_mask(shifted(on_host(self.supervised), 1 + depth), self.supervised.device)

    def select(self, values: Tensor, rows: Tensor) -> Tensor:
        """`values[rows]`, without waiting for a GPU.

        That holds if `rows` is on the host, or comes from `rows(depth)` or a `Slot`.
        """
        return select(values, rows)

    def distil(
        self,
        logits: Tensor,
        *,
        depth: int,
        rows: Tensor | None = None,
        vocabulary: DraftVocabulary | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The configured loss of draft `logits` [R, V] against the target's distribution, summed.

        It also counts accuracy.

        `logits` are the drafts at `depth` of `rows`, in row-major order: by default `rows(depth)`, or a part of it.
        `weights` [R] multiply the rows' losses.
        """
        answers = self._require_answers()
        labels = answers.labels(self._drafted(depth, rows), vocabulary)
        return answers.distiller.loss(logits, labels, depth, weights)

    def target_logits(
        self, *, depth: int, rows: Tensor | None = None, vocabulary: DraftVocabulary | None = None
    ) -> Tensor:
        """[R, V]: the target's logits at `rows`, scaled by `train.temperature`, for a drafter's own loss."""
        return self._require_answers().labels(self._drafted(depth, rows), vocabulary).logits

    def _require_answers(self) -> Answers:
        if self._answers is None:
            raise SpecloopError(
                "this TrainingBatch has no target to distil from; make it with TrainingBatch.from_tokens"
            )
        return self._answers

    def _drafted(self, depth: int, rows: Tensor | None) -> Tensor:
        """[B, T] bool, on the host: the tokens that these rows draft."""
        rows = shifted(on_host(self.supervised), 1 + depth) if rows is None else on_host(rows)
        return shifted(rows, -1 - depth)


def empty_target_kv(target: Target, layers: Sequence[int], rows: int, length: int) -> dict[int, TargetKV]:
    """A batch's `target_kv`, all zeros, for `copy_target_kv` to fill."""
    if layers and target.replica.is_split:
        raise SpecloopError("no rank of a split target holds all of its keys and values; load it whole")
    target_kv = {}
    for layer in layers:
        require_attention(layer, target.kv_specs)
        spec = target.kv_specs[layer]
        keys = torch.zeros(rows, spec.kv_heads, length, spec.key_size, dtype=target.dtype, device=target.device)
        values = keys.new_zeros(rows, spec.kv_heads, length, spec.value_size)
        target_kv[layer] = TargetKV.for_training(keys, values, spec.span)
    return target_kv


def copy_target_kv(state: ModelState, length: int, target_kv: Mapping[int, TargetKV], row: int) -> None:
    """Copy the first `length` positions of a state from `Target.read_with_state` to one row of a batch."""
    for layer, into in target_kv.items():
        keys, values = state.attention(layer).read(slice(0, 1), length)
        into.keys[row, :, :length] = keys[0]
        into.values[row, :, :length] = values[0]


def shifted(values: Tensor, steps: int) -> Tensor:
    """[B, T] -> entry t + `steps` at each t, and 0 past either end."""
    steps = max(-values.shape[1], min(steps, values.shape[1]))
    return torch.nn.functional.pad(values, (-steps, steps))
