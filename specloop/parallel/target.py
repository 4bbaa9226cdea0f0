"""One rank's part of a target."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specloop.errors import SpecloopError
from specloop.parallel import shards, stage
from specloop.parallel.replica import Replica
from specloop.target import Block, ModelState, Target, TargetOutput, survey
from specloop.target.loading import load_model, load_skeleton, load_tokenizer, loaded_commit
from specloop.target.quantization import Quantization


class SplitTarget(Target):
    """Holds the weights and the KV of `layers` alone. Every rank of its replica must make the same calls.

    The cache is sized by watching the model attend, so it has the heads that this rank really gets.
    """

    _why_nan = "split into stages its logits are NaN, as when a layer reads an earlier one"
    _follows_model = False

    def __init__(self, model: PreTrainedModel, replica: Replica, layers: range, **options: Any) -> None:
        self.replica: Replica = replica
        self.layers = layers
        self._handover = stage.Handover(model, layers, replica) if replica.stage_count > 1 else None
        # A trace would not record the messages, and a packed copy would double the memory that splitting saves.
        super().__init__(model, matmul="torch", **options)
        for tap in (0, self.layer_count):  # now, because a drafter asks on one rank
            super().feature_size(tap)

    @classmethod
    def load(
        cls,
        replica: Replica,
        name: str | os.PathLike[str],
        *,
        device: torch.device,
        revision: str | None = None,
        dtype: str | torch.dtype = "auto",
        kv_dtype: str | torch.dtype = "auto",
        load_format: str = "auto",
        matmul: str = "auto",
        compile: bool = False,
        trust_remote_code: bool = False,
        quantization: Quantization = None,
    ) -> Self:
        if matmul not in ("auto", "torch") or compile:
            raise SpecloopError("a split target runs its modules as they are; unset target.matmul and target.compile")
        if quantization is not None and replica.shards.size() > 1:
            raise SpecloopError("parallel.tensor cannot shard a quantised target; use parallel.pipeline")
        name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
        hub: dict[str, Any] = {"revision": revision and str(revision), "trust_remote_code": trust_remote_code}
        read = partial(
            load_model, name, device=device, dtype=dtype, load_format=load_format, quantization=quantization, **hub
        )
        together = partial(replica.together, f"loading {name}")
        layers = together(lambda: _own_layers(load_skeleton(name, **hub), replica))
        model, tokenizer = together(lambda: (_read_part(read, layers, replica), load_tokenizer(name, **hub)))
        target = cls(model, replica, layers, tokenizer=tokenizer, kv_dtype=kv_dtype)
        target.revision = loaded_commit(name, hub["revision"])
        if replica.leads and isinstance(table := model.get_input_embeddings(), stage.AbsentEmbedding):
            table.fetch = cache(partial(_read_embedding, read))
        return target

    def new_cache(self, **sizes: Any) -> ModelState:
        return self.replica.together("the KV cache", partial(super().new_cache, **sizes))

    def forward(
        self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = (), *, share: bool = True
    ) -> list[TargetOutput]:
        """Without `share` the outputs stay with the leader. The rest get placeholders of the same shapes and types."""
        if self._handover:
            self._handover.taps = taps
        with self.replica.collective():
            outputs = super().forward(cache, blocks, taps)
        if not share:
            return outputs
        sent = self.replica.share
        return [TargetOutput(sent(logits), None if states is None else sent(states)) for logits, states in outputs]

    def feature_size(self, tap: int) -> int:
        if not 0 <= tap <= self.layer_count:
            raise SpecloopError(f"tap {tap} is not one of the target's hidden states, 0 to {self.layer_count}")
        return super().feature_size(tap if tap == self.layer_count else 0)

    def reference_logits(self, texts: Tensor) -> Tensor:
        if self._handover:
            self._handover.taps = ()
        with self.replica.collective():
            logits = super().reference_logits(texts)
        return self.replica.share(logits)

    def _layers_agree(self) -> bool:
        """Each stage checks its own layers."""
        agree = super()._layers_agree()
        with self.replica.collective():
            return all(self.replica.ranks.each(lambda: agree))


def _own_layers(skeleton: PreTrainedModel, replica: Replica) -> range:
    """This stage's layers. It first refuses any split that the config alone shows to be impossible."""
    survey.check_architecture(skeleton)
    if replica.shards.size() > 1:
        shards.check_shardable(skeleton, replica.shards.size())
    return stage.stage_layers(len(stage.layers_of(skeleton)), replica.stage_count, replica.stage)


def _read_part(read: Callable[..., PreTrainedModel], layers: range, replica: Replica) -> PreTrainedModel:
    def trim(model: PreTrainedModel) -> None:
        stage.keep_only(model, layers, embedding=replica.stage == 0, head=replica.leads)
        if replica.shards.size() > 1:
            shards.shard(model, replica.shards)

    model = read(trim=trim)
    shards.keep_slices(model)
    if not replica.leads:
        stage.drop_head(model)  # a tied one was kept for loading
    return model


def _read_embedding(read: Callable[..., Any]) -> nn.Parameter:
    model = read(trim=partial(stage.keep_only, own=range(0), embedding=True, head=False))
    return model.get_input_embeddings().weight
