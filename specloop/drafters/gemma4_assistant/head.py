"""The network of a Gemma 4 assistant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm, Gemma4TextRotaryEmbedding

from specloop.drafters.batch import TrainingBatch
from specloop.drafters.cacheless import CachelessHead
from specloop.drafters.gemma4_assistant.config import (
    MODEL_TYPES,
    OWN_TYPE,
    SLIDING,
    read_clusters,
    read_text_config,
    source_layers,
)
from specloop.drafters.gemma4_assistant.layers import QueryLayer, TokenClusters
from specloop.drafters.gemma4_assistant.layout import DRAFT_IDS, from_published, to_published
from specloop.drafters.picking import Scores
from specloop.errors import SpecloopError, require_int
from specloop.target import AttentionSpan, Target, TargetKV
from specloop.target.key_rotation import KeyRotation

_DRAFT_TOKENS = 3
_BRANCH_SIZE = 0.5  # of each normalised branch in a fresh head, so that the input is not drowned


class Gemma4AssistantHead(CachelessHead):
    """A Gemma 4 assistant's network, to subclass for `drafter.head`.

    Each layer attends to the target's last layer of the same type (sliding or full) that stores keys and values. Its
    queries have the root's position at every depth.

    masked_embedding  the clusters that choose which tokens are scored, or None.
    """

    family = "gemma4_assistant"

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in MODEL_TYPES

    def __init__(self, stored: Mapping[str, Any], target: Target) -> None:
        text = read_text_config(stored, target)
        width, backbone = text.hidden_size, stored["backbone_hidden_size"]
        keys: dict[str, Any] = dict(hidden_size=width, vocab_size=text.vocab_size)
        keys |= dict(max_position_embeddings=target.context_limit, rope_parameters={"rope_type": "default"})
        super().__init__(PreTrainedConfig(**keys), [target.layer_count])
        self._stored, self._published = dict(stored), stored["model_type"] != OWN_TYPE
        self._embedding_width = target.held_model.get_input_embeddings().get_parameter("weight").shape[1]
        self._layer_types, sources = list(text.layer_types), source_layers(target)
        self._sources = {kind: sources[kind] for kind in self._layer_types}
        self.target_kv_layers = tuple(self._sources.values())
        specs = {kind: target.kv_specs[layer] for kind, layer in self._sources.items()}
        self._spans = {kind: spec.span for kind, spec in specs.items()}
        if self._published:
            self._embedding_scale = float(torch.tensor(backbone**0.5).to(target.dtype))  # as the target rounds it
            self._attention_scale: float | None = 1.0
            rotations = {kind: _gemma_rotation(text, kind, spec.key_size) for kind, spec in specs.items()}
            if SLIDING in specs:
                require_int("its text_config.sliding_window", text.sliding_window, 1)
                # transformers shows an assistant `sliding_window` + 1 keys, and a span counts the root too.
                self._spans[SLIDING] = AttentionSpan(window=text.sliding_window + 2)
        else:
            self._embedding_scale = stored["embedding_scale"]
            self._attention_scale = None  # only Gemma's keys are small enough for a scale of 1
            rotations = {kind: KeyRotation.of(target, layer) for kind, layer in self._sources.items()}
        self.rotations = nn.ModuleDict(rotations)
        self.pre_projection = nn.Linear(self._embedding_width + backbone, width, bias=False)
        layers = [QueryLayer(text, specs[kind].key_size, specs[kind].value_size) for kind in self._layer_types]
        self.model = nn.ModuleDict(dict(layers=nn.ModuleList(layers), norm=Gemma4RMSNorm(width, text.rms_norm_eps)))
        self.post_projection = nn.Linear(width, backbone, bias=False)
        clusters = read_clusters(stored, text.vocab_size)
        self.masked_embedding = None if clusters is None else TokenClusters(clusters, width, text.vocab_size)
        self.stock_weights = {name for name, _ in self.named_parameters()}

    @property
    def layers(self) -> Any:
        """The head's decoder layers."""
        return self.model["layers"]

    @property
    def table_widths(self) -> tuple[int, int]:
        return self._embedding_width, self.config.hidden_size

    @torch.no_grad()
    def randomise(self) -> Self:
        super().randomise()
        # A fresh head's hidden states feed the target's `lm_head`, so they can stand for the target's own.
        nn.init.eye_(self.post_projection.weight)
        for layer in self.layers:
            layer.post_attention_layernorm.weight.fill_(_BRANCH_SIZE)
            layer.post_feedforward_layernorm.weight.fill_(_BRANCH_SIZE)
        return self

    def set_output_size(self, rms: Tensor) -> None:
        """Scale the output states to the target's size, and scale the input states down by the same factors."""
        if len(rms) == self.config.hidden_size:
            self.get_parameter("model.norm.weight").copy_(rms)
        self.pre_projection.weight[:, self._embedding_width :] /= rms.clamp(min=0.1 * float(rms.median()))

    def forward(self, tokens: Tensor, states: Tensor, target_kv: Mapping[int, TargetKV]) -> tuple[Tensor, Tensor]:
        """Return the hidden states for `logits`, and the states to pass to the children."""
        hidden, queries = self.segment(0, tokens, states)
        *earlier_types, last_type = self._layer_types
        for index, kind in enumerate(earlier_types, start=1):
            hidden, queries = self.segment(index, hidden, self._attend(kind, queries, target_kv))
        hidden, states = self.segment(len(self.layers), hidden, self._attend(last_type, queries, target_kv))
        return hidden, states

    def target_kv_window(self, layer: int) -> int | None:
        (span,) = (self._spans[kind] for kind, source in self._sources.items() if source == layer)
        return span.window or span.chunk

    def _attend(self, kind: str, queries: Tensor, target_kv: Mapping[int, TargetKV]) -> Tensor:
        kv = replace(target_kv[self._sources[kind]], span=self._spans[kind])
        return kv.attend(self.rotations[kind](queries, kv.positions), scale=self._attention_scale).flatten(2)

    def segment(self, index: int, *inputs: Tensor) -> Sequence[Tensor]:
        """Run the ops between two attention calls, ending at the queries of layer `index`.

        The first segment starts from the inputs, and the last one ends at the outputs.
        """
        if index == 0:
            tokens, states = inputs
            embeddings = self.embed_tokens(tokens) * self._embedding_scale
            hidden = self.pre_projection(torch.cat([embeddings.to(states.dtype), states], dim=-1))
        else:
            hidden = self.layers[index - 1].finish(*inputs)
        if index < len(self.layers):
            return hidden, self.layers[index].queries(hidden)
        hidden = self.model["norm"](hidden)
        return hidden, self.post_projection(hidden)

    def segment_inputs(self) -> Sequence[Sequence[str | int]]:
        later = [(self.config.hidden_size, layer.attended_width) for layer in self.layers]
        return [("tokens", self.post_projection.out_features), *later]

    def logits(self, states: Tensor) -> Tensor:
        """The draft logits. As in transformers, tokens outside the best clusters score below all tokens inside them."""
        logits = super().logits(states)
        if self.masked_embedding is None:
            return logits
        scored = logits.new_zeros(*logits.shape[:-1], self.config.vocab_size, dtype=torch.bool)
        scored.scatter_(-1, self.masked_embedding.candidates(states), True)
        if self.vocabulary is not None:
            scored = scored[..., self.vocabulary.ids]
        # A trimmed vocabulary may have no token of those clusters.
        lowest = logits.where(scored, logits.amax(-1, keepdim=True)).amin(-1, keepdim=True)
        return logits.where(scored, lowest - 1)

    def scores(self, hidden: Tensor) -> Scores:
        if self.masked_embedding is None or self.vocabulary is not None:
            return super().scores(hidden)
        ids = self.masked_embedding.candidates(hidden)
        rows = nn.functional.embedding(ids, self.lm_head.weight)
        return Scores((rows @ hidden[..., None])[..., 0], ids, states=hidden)

    def loss(self, batch: TrainingBatch, hidden: Tensor, depth: int) -> Tensor:
        loss = super().loss(batch, hidden, depth)
        if self.masked_embedding is None:
            return loss
        return loss + self.masked_embedding.loss(hidden, batch.select(batch.ahead(depth + 1), batch.rows(depth)))

    def from_layout(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return from_published(tensors, self._stored, self.config.vocab_size) if self._published else tensors

    def to_layout(self, tensors: dict[str, Tensor], target: Target) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {key: value for key, value in self._stored.items() if key != DRAFT_IDS}
        if not self._published:
            return config, tensors
        table = tensors.get("lm_head.weight")
        if table is None or self.vocabulary is not None:
            whole = target.table(target.held_model.get_output_embeddings())[: target.vocab_size]
            if whole.shape[1] != self.config.hidden_size:
                whole = whole.new_zeros(len(whole), self.config.hidden_size)
            table = whole if table is None else whole.index_copy(0, self.target_ids(), table.to(whole))
        if self.vocabulary is not None:
            config[DRAFT_IDS] = self.vocabulary.ids.tolist()
        text = {key: value for key, value in config["text_config"].items() if key not in ("dtype", "torch_dtype")}
        config |= {"tie_word_embeddings": True, "text_config": text | {"tie_word_embeddings": True}}
        config.setdefault("num_assistant_tokens", _DRAFT_TOKENS)  # transformers' `generate` fails without it
        return config, to_published(tensors, table)


def _gemma_rotation(text: Any, kind: str, key_size: int) -> KeyRotation:
    if (rope_type := text.rope_parameters[kind]["rope_type"]) not in ("default", "proportional", "linear"):
        raise SpecloopError(f"its {kind} layers have RoPE of type {rope_type!r}, which specloop does not implement")
    frequencies = Gemma4TextRotaryEmbedding(text).get_buffer(f"{kind}_inv_freq")
    if (size := 2 * len(frequencies)) != key_size:
        raise SpecloopError(f"its {kind} heads have {size} channels, and the target's keys have {key_size}")
    return KeyRotation(key_size, frequencies.tolist())
