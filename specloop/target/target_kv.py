"""The target's keys and values, for a drafter that attends to them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specloop.core.sequences import Sequences
from specloop.errors import SpecloopError, require_int
from specloop.target.attention import without_cudnn
from specloop.target.block import Block
from specloop.target.kv_cache import ZERO_ENTRY, AttentionSpan


@dataclass(frozen=True)
class TargetKV:
    """One target layer's cached keys and values, after RoPE, for a drafter to attend to.

    Decoding has one root for each request (R = 1). Training has one for each row of the batch (R = T).

    keys       [B, KV heads, S, key size]: entry s is position s, or `starts` + s.
    values     [B, KV heads, S, value size].
    positions  [B, R] int64: each root's position. The target has not read the root, so it sees only earlier keys.
    span       the layer's sliding window or chunk, which is counted from the root.
    window     a root sees only the last `window` positions, its own included, whatever the `span`.
    starts     [B, 1] int64: the position of each row's first entry, if a `window` has left out the older keys.
    """

    keys: Tensor
    values: Tensor
    positions: Tensor
    span: AttentionSpan = AttentionSpan()  # noqa: RUF009
    window: int | None = None
    starts: Tensor | None = None

    @classmethod
    def from_sequences(cls, sequences: Sequences, layer: int, *, window: int | None = None) -> "TargetKV":
        """Copy one layer's keys and values of the committed text, for use in `propose`.

        A CUDA graph can hold this call.

        With a `window` it copies only that many positions, so its time does not grow with the text.
        """
        state = sequences.target_state.attention(layer)
        roots = sequences.lengths[:, None] - 1
        length = Block.context_for(sequences, 0) or max(int(roots.max()), 1)
        starts = None
        if window is not None:
            require_int("window", window, 1)
            if window < length:
                length, starts = window, (roots - window).clamp(min=0)
        positions = _key_positions(length, starts, roots.device)
        rows = slice(sequences.first_row, sequences.first_row + len(sequences))
        entries = state.entries(rows, positions, ZERO_ENTRY)
        keys, values = state.gather(entries.where(positions < roots, ZERO_ENTRY))
        return cls(keys.to(state.dtype), values.to(state.dtype), roots, state.spec.span, window, starts)

    @classmethod
    def for_training(cls, keys: Tensor, values: Tensor, span: AttentionSpan) -> "TargetKV":
        """From a batch's keys and values, [B, KV heads, T, size]. Row t has its root at t + 1."""
        rows, _, length, _ = keys.shape
        return cls(keys, values, torch.arange(1, length + 1, device=keys.device).expand(rows, length), span)

    def visible(self) -> Tensor:
        """[B, R, S] bool: the keys that each root attends to."""
        roots = self.positions[..., None]
        keys = _key_positions(self.keys.shape[2], self.starts, roots.device)[:, None]
        return (keys < roots) & self.span.within(self.window).allows(roots, keys)

    def attend(self, queries: Tensor, *, scale: float | None = None) -> Tensor:
        """Attention of the drafter's queries over these keys and values.

        `queries` [B, N, heads, key size] gives [B, N, heads, value size]. N is T in training, and any number in
        decoding.

        `heads` is a multiple of the KV heads. `scale` defaults to 1 / sqrt(key size). A root that sees no key gets 0.
        """
        self._check(queries)
        rows, count, heads, key_size = queries.shape
        kv_heads = self.keys.shape[1]
        group = heads // kv_heads
        visible = self.visible()
        sees_nothing = ~visible.any(-1, keepdim=True)
        mask = (visible | sees_nothing).expand(rows, count, -1).repeat(1, group, 1)
        # The query heads of a group become extra query rows, so K and V are never repeated.
        folded = queries.transpose(1, 2).reshape(rows, kv_heads, group * count, key_size)
        keys, values = self.keys.to(queries.dtype), self.values.to(queries.dtype)
        with without_cudnn(folded):
            output = scaled_dot_product_attention(folded, keys, values, attn_mask=mask[:, None], scale=scale)
        output = output.reshape(rows, heads, count, -1).transpose(1, 2)
        return output.masked_fill(sees_nothing[..., None], 0)

    def _check(self, queries: Tensor) -> None:
        rows, kv_heads, _, key_size = self.keys.shape
        roots = self.positions.shape[1]
        if queries.ndim == 4:
            height, count, heads, size = queries.shape
            if height == rows and roots in (1, count) and heads % kv_heads == 0 and size == key_size:
                return
        wanted = f"[{rows}, {'any number' if roots == 1 else roots}, a multiple of {kv_heads}, {key_size}]"
        raise SpecloopError(f"attend needs queries of shape {wanted}, got {list(queries.shape)}")


def _key_positions(count: int, starts: Tensor | None, device: torch.device) -> Tensor:
    """[B or 1, count]"""
    entries = torch.arange(count, device=device)[None]
    return entries if starts is None else starts + entries
