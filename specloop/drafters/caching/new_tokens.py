"""The tokens of one forward pass over a drafter's cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from specloop.core.tree import EMPTY
from specloop.errors import SpecloopError
from specloop.target import Block, CachedAttention, FlatBlock, ModelState, Target
from specloop.target.kv_cache import SPARE_ENTRY

FeaturesOf = Callable[[FlatBlock], Tensor]


class NewTokens:
    """The t tokens that one forward pass adds to a `DrafterCache`, with all rows laid end to end.

    On a GPU they include padding, whose outputs mean nothing.
    """

    def __init__(
        self,
        block: Block,
        states: Sequence[ModelState],
        *,
        features_of: FeaturesOf | None = None,
        parents: Callable[[], Tensor] | None = None,
    ) -> None:
        self._block, self._states, self._features_of, self._parents = block, states, features_of, parents

    @cached_property
    def _flat(self) -> FlatBlock:
        return FlatBlock(self._block)

    def __len__(self) -> int:
        return self._flat.count

    @property
    def tokens(self) -> Tensor:
        """[1, t] int64: the token ids."""
        return self._flat.tokens[None]

    @property
    def positions(self) -> Tensor:
        """[1, t] int64: each token's position in its own text."""
        return self._flat.positions[None]

    @cached_property
    def features(self) -> Tensor:
        """[1, t, taps * H], for committed text: the target's taps at the token before each token."""
        if self._features_of is None:
            raise SpecloopError("only committed text has features, and only in a DrafterCache that was given `taps`")
        return self._features_of(self._flat)[None]

    def attention(self, network: int = 0) -> Callable[..., Tensor]:
        """Return the function `attend(queries, keys, values)` for this forward pass.

        It takes three tensors of [1, heads, t, D], and returns [1, t, heads, D].

        Each layer calls it once, in order. It stores the keys and values, and attends to the text and the ancestors.
        """
        return CachedAttention(self._states[network].kv, [self._flat])

    def write(self, keys_and_values: Iterable[tuple[Tensor, Tensor]], network: int = 0) -> None:
        """Store each layer's keys and values of committed text, [1, KV heads, t, D] each, without attending."""
        flat, block, layers = self._flat, self._block, self._states[network].kv.calls
        rows = block.packed.rows if block.packed else flat.rows
        if block.first_row:
            rows = rows + block.first_row
        entries = layers[0].entries(rows, flat.positions[:, None], SPARE_ENTRY).flatten()
        if block.context is not None:
            entries = entries.masked_fill(block.tokens.flatten() == EMPTY, SPARE_ENTRY)
        for layer, pair in zip(layers, keys_and_values, strict=True):
            layer.pool.index_copy_(1, entries, torch.cat(pair, dim=-1)[0].to(layer.dtype))

    def run(self, model: Target, *, score: bool = True, known_size: int | None = None) -> Tensor:
        """Run the cache's draft model over these tokens. With `score`, return the nodes' logits, [B, n, V].

        Token ids from `known_size` on are read as the last known id.
        """
        block = self._block
        if not score:
            block = replace(block, scored=block.tokens[:, :0])
        if known_size is not None:
            block = replace(block, tokens=block.tokens.clamp(max=known_size - 1))
        return model.forward(self._states[0], [block])[0].logits

    def at_nodes(self, outputs: Tensor) -> Tensor:
        """Reshape this pass's outputs, [1, t, C], to the level's nodes, [B, n, C].

        Committed text has one node, which is its last token.
        """
        flat = self._flat
        if self._block.is_text:
            return outputs[0].index_select(0, flat.scored_tokens())[:, None]
        return flat.to_grid(outputs[0])

    def at_parents(self, values: Tensor) -> Tensor:
        """Pick each new token's parent from `values`, [B, nodes, C], and return [1, t, C].

        `nodes` is the shape's count of scratch nodes.
        """
        if self._parents is None:
            raise SpecloopError("only the levels below the root have parents; committed text has `features`")
        return self._flat.pick(values, self._parents())[None]

    def previous(self, outputs: Tensor, carried: Tensor) -> Tensor:
        """[1, t, C] -> [1, t, C], for committed text: the output at the token before each token.

        `carried` [B, C] holds each row's last output from one pass to the next, and is updated in place.
        """
        flat, block = self._flat, self._block
        if prompts := block.packed:
            shifted = prompts.previous(outputs[0], carried)
            carried.copy_(torch.where(prompts.present[:, None], outputs[0, prompts.last], carried))
            return shifted[None]
        carried = carried[block.rows]
        shifted = flat.from_grid(torch.cat([carried[:, None], flat.to_grid(outputs[0])[:, :-1]], dim=1))
        carried.copy_(torch.where(block.tokens[:, :1] == EMPTY, carried, self.at_nodes(outputs)[:, 0]))
        return shifted[None]
