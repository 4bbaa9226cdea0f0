"""Multi-token prediction: modules that go on from the target's last hidden state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from specloop.core.shapes import TreeShape
from specloop.drafters.checkpoints.engines import CHAIN_DEPTH, Serving
from specloop.drafters.checkpoints.files import Config, Files, Tensors
from specloop.drafters.head import layer_sizes
from specloop.drafters.learned import Source
from specloop.drafters.mtp.checkpoint import export_mtp, has_mtp, load_mtp, mtp_limits, save_with_target
from specloop.drafters.mtp.head import MTPHead
from specloop.drafters.picking import StopRule
from specloop.drafters.recurrent import RecurrentDrafter
from specloop.errors import SpecloopError, require_int
from specloop.target import Target


class MTP(RecurrentDrafter[MTPHead]):
    """A drafter of multi-token prediction modules, as in DeepSeek-V3.

    Without a `checkpoint`, it takes the modules in the target's own files. If there are none, it makes fresh ones.

    `modules=1` reuses one module at every depth. With more, each depth has its own module. The default is all of the
    checkpoint's modules, or 1. `HeadDrafter` and `RecurrentDrafter` describe the other options.
    """

    head_class, may_be_in_target = MTPHead, True

    def __init__(
        self,
        *,
        checkpoint: Source | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        vocab_size: int | None = None,
        quantization: str | None = None,
        modules: int | None = None,
        greedy: bool = False,
        passes: int | None = None,
        decay: float = 0.8,
        head: "str | type[MTPHead] | None" = None,
        context_limit: int | str | None = None,
        window: int | None = None,
        stop: str | StopRule | None = None,
        config_overrides: Mapping[str, Any] | None = None,
        engine: str | None = None,
    ) -> None:
        super().__init__(
            checkpoint=checkpoint,
            revision=revision,
            load_format=load_format,
            vocab_size=vocab_size,
            quantization=quantization,
            greedy=greedy,
            passes=passes,
            head=head,
            context_limit=context_limit,
            window=window,
            stop=stop,
            config_overrides=config_overrides,
            engine=engine,
            decay=decay,
        )
        if modules is not None:
            require_int("drafter.modules", modules, 1)
        self._module_count = modules

    def _source(self, target: Target) -> str | None:
        if self._checkpoint is None and not self._dummy and has_mtp(target):
            return target.name
        return self._checkpoint

    def _fresh(self, target: Target) -> MTPHead:
        config = target.held_model.config
        if config.model_type not in ("deepseek_v3", "glm4_moe"):
            config = LlamaConfig(**layer_sizes(target, layers=1))
        return self.head_class(config, tap=target.layer_count, modules=self._module_count or 1)

    def _from_files(self, files: Files, target: Target, *, dummy: bool) -> MTPHead:
        return load_mtp(files, target, self.head_class, modules=self._module_count, dummy=dummy)

    def _to_files(self, head: MTPHead) -> tuple[Config, Tensors]:
        return export_mtp(head, self.target)

    def _serving(self, head: MTPHead, config: Config) -> Serving:
        return Serving(head.family, CHAIN_DEPTH, list(mtp_limits(head, self.target)))

    def _how_to_serve(self, serving: Serving, folder: Path, engine: str | None) -> str:
        if serving.limits:
            return super()._how_to_serve(serving, folder, engine)
        call = f"drafter.save(another_folder, engine={engine or 'vllm'!r})"
        return f"Saved {folder}. Engines read MTP modules from a copy of the target, which {call} writes."

    def save(
        self,
        folder: str | Path,
        *,
        dtype: torch.dtype = torch.bfloat16,
        overwrite: bool = False,
        engine: str | None = None,
    ) -> None:
        """Export the modules alone. With an `engine`, it acts as `save_with_target`, and keeps the target's dtypes."""
        if engine is None:
            super().save(folder, dtype=dtype, overwrite=overwrite)
            return
        serving = self._require_served(engine)
        self.save_with_target(folder)
        self._advise(serving.advice(Path(folder).expanduser().resolve(), self.target, engine))

    def default_depth(self, target: Target) -> int | None:
        self._bind(target)
        modules = self._held_head.stages
        return modules if modules > 1 else None

    def _check_shape(self, shape: TreeShape) -> None:
        modules = self._held_head.stages
        if modules > 1 and self._passes not in (None, modules):
            raise SpecloopError(f"drafter.passes is for a reused module; {modules} modules train {modules} depths")
        if 1 < modules < shape.depth:
            raise SpecloopError(
                f"{modules} MTP modules draft {modules} tokens, but tree.depth is {shape.depth}; "
                "lower it, or reuse the first module with drafter.modules=1"
            )

    def save_with_target(self, folder: str | Path) -> None:
        """Write a copy of the target's checkpoint that holds these modules, as serving engines need."""
        save_with_target(self._held_head, Path(folder).expanduser(), self.target, self.provenance)
