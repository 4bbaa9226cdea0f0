"""A GGUF file's tensors under the names, and in the layouts, of a transformers model."""

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor
from transformers import PreTrainedModel

from specloop.target.gguf.config import ROPE_DIVISORS
from specloop.target.gguf.file import FLOAT_TYPES, GgufFile, type_name
from specloop_kernels.native.blocks import BLOCK_TYPES, Blocks

_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}


class Weights:
    """Refuses a file whose tensors are not exactly those of `skeleton`, a model that need have no values.

    shapes  of the model's parameters, by name. A tied one comes once.
    """

    def __init__(self, file: GgufFile, skeleton: PreTrainedModel) -> None:
        self._file, self._config = file, skeleton.config
        self._architecture = file.value("general.architecture", str)
        self._names = get_tensor_name_map(_ARCHITECTURES[self._architecture], self._config.num_hidden_layers)
        self.shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters()}
        self._sources = {name: self._sources_of(name) for name in self.shapes}
        self._check()

    def _sources_of(self, name: str) -> list[str]:
        """The stored tensors that make up a parameter. Most files keep the experts' gate and up projections apart."""
        layer, _, projection = name.removeprefix("model.layers.").partition(".mlp.experts.")
        if not projection:
            return [self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        whole = f"blk.{layer}.ffn_{projection.removesuffix('_proj')}_exps.weight"
        if projection == "gate_up_proj" and whole not in self._file.tensors:
            return [f"blk.{layer}.ffn_{half}_exps.weight" for half in ("gate", "up")]
        return [whole]

    def _check(self) -> None:
        file = self._file
        wanted = [source for sources in self._sources.values() for source in sources]
        if missing := [source for source in wanted if source not in file.tensors]:
            raise file.refusal(f"it lacks {len(missing)} of the model's tensors, among them {missing[0]}")
        if extra := sorted(file.tensors.keys() - {*wanted, ROPE_DIVISORS}):
            raise file.refusal(f"the model has no place for {len(extra)} of its tensors, among them {extra[0]}")
        for name, sources in self._sources.items():
            shape = list(self.shapes[name])
            if len(sources) > 1:
                shape[1] //= len(sources)
            for source in sources:
                stored = list(file.tensors[source].shape)
                if stored != shape and [1, *stored] != shape:  # a matrix of one row may be stored as a vector
                    raise file.refusal(f"{source} has shape {stored}, and its metadata implies {shape}")

    def quantized_types(self, name: str) -> set[str]:
        """The types, other than floats, in which a parameter is stored."""
        stored = [self._file.tensors[source] for source in self._sources[name]]
        return {type_name(each) for each in stored if each.type not in FLOAT_TYPES}

    def floats(self, name: str) -> Tensor:
        """A parameter's values, in the file's float type or else in fp32."""
        parts = [self._file.floats(source) for source in self._sources[name]]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values.float() - 1  # the file holds the whole gain, and Gemma's norms add the 1 themselves
        return self._in_model_order(name, values.view(self.shapes[name]))

    def blocks(self, name: str) -> Blocks | None:
        """A matrix with its stored bytes, if the integer kernels read its type."""
        (source,) = self._sources[name]
        if (type_ := type_name(self._file.tensors[source])) not in BLOCK_TYPES:
            return None
        outputs, inputs = self.shapes[name]
        return Blocks(self._in_model_order(name, self._file.rows(source).view(outputs, -1)), type_, inputs)

    def expert_blocks(self, name: str) -> list[Blocks] | None:
        """Each expert's matrix with its stored bytes, if all its parts have one type that the integer kernels read."""
        sources = self._sources[name]
        type_, *others = {type_name(self._file.tensors[source]) for source in sources}
        if others or type_ not in BLOCK_TYPES:
            return None
        parts = map(self._file.rows, sources)
        return [Blocks(torch.cat(rows), type_, self.shapes[name][2]) for rows in zip(*parts, strict=True)]

    def _in_model_order(self, name: str, rows: Tensor) -> Tensor:
        """For Llama, llama.cpp rotates neighbouring pairs of a head, where transformers pairs the head's two halves."""
        if self._architecture != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        return rows.unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
