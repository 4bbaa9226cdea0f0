"""Eagle3: one layer that reads a low, a middle and a high state of the target."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers import LlamaConfig, PreTrainedConfig

from specloop.drafters.batch import Statistics
from specloop.drafters.checkpoints.engines import CHAIN_DEPTH, Serving
from specloop.drafters.checkpoints.files import Config, Files, Tensors
from specloop.drafters.checkpoints.layouts import LAYOUTS, is_speculators
from specloop.drafters.eagle3 import copying
from specloop.drafters.eagle3.checkpoint import export_eagle3, load_eagle3
from specloop.drafters.eagle3.head import Eagle3Head, Eagle3Variant
from specloop.drafters.eagle3.serving import eagle3_limits
from specloop.drafters.head import default_taps, layer_sizes, tap_sizes
from specloop.drafters.learned import Source
from specloop.drafters.picking import StopRule
from specloop.drafters.recurrent import RecurrentDrafter
from specloop.errors import SpecloopError, require_choice, require_int
from specloop.target import Target

_NARROW = 1024
_NARROW_HEAD_SIZE = 128


class Eagle3(RecurrentDrafter[Eagle3Head]):
    """The EAGLE-3 drafter (Li et al., 2025): a small head over three hidden states of the target.

    `taps` index transformers' `hidden_states`, and override a checkpoint's taps. `layout` is the layout that `save`
    writes.

    A fresh head has `layers` layers (default: 1). `copy_heads` of its KV heads start as induction heads: usually 2, and
    none if the target's hidden size is below 256. `HeadDrafter` and `RecurrentDrafter` describe the other options.
    """

    head_class = Eagle3Head

    def __init__(
        self,
        *,
        checkpoint: Source | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        vocab_size: int | None = None,
        quantization: str | None = None,
        taps: Sequence[int] | None = None,
        greedy: bool = False,
        passes: int | None = None,
        decay: float = 0.8,
        layout: str = "auto",
        layers: int | None = None,
        copy_heads: int | None = None,
        head: "str | type[Eagle3Head] | None" = None,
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
        require_choice("drafter.layout", layout, LAYOUTS)
        if layers is not None:
            require_int("drafter.layers", layers, 1)
        if copy_heads is not None:
            require_int("drafter.copy_heads", copy_heads, 0)
            if checkpoint is not None:
                raise SpecloopError("drafter.copy_heads is for a fresh head; with drafter.checkpoint, leave it unset")
        self._taps, self._layout, self._layers = taps, layout, layers
        self._wanted_copy_heads = copy_heads
        self._planned_copy_heads = 0

    def _fresh(self, target: Target) -> Eagle3Head:
        taps = default_taps(target) if self._taps is None else self._taps
        config = LlamaConfig(**layer_sizes(target, layers=self._layers or 1))
        if config.hidden_size <= _NARROW:  # all that the head learns of a token passes through its values
            config.num_key_value_heads = config.num_attention_heads
        build = partial(self.head_class, taps=taps, tap_sizes=tap_sizes(target, taps), variant=Eagle3Variant())
        shaped, wanted = _shaped_for_copying(config), self._wanted_copy_heads
        if wanted is None and self._as_released:
            return build(config)
        self._planned_copy_heads = _count_copy_heads(shaped, wanted)
        if not self._planned_copy_heads:
            return build(config)
        head = build(shaped)
        if (replaced := copying.replaced_matrix(head)) is None:
            return head
        cause = f"{type(head).__name__} replaces {replaced}, so it cannot begin with copy heads"
        if wanted is not None:
            raise SpecloopError(f"{cause}; leave drafter.copy_heads unset")
        self._advise(f"{cause}. Compare it with drafter.copy_heads=0.")
        self._planned_copy_heads = 0
        return build(config)

    @property
    def _copy_heads(self) -> int:
        """A released training resumes without copy heads, unless the user has set `copy_heads`."""
        return 0 if self._as_released and self._wanted_copy_heads is None else self._planned_copy_heads

    def extra_repr(self) -> str:
        text = super().extra_repr()
        return f"{text}, copy_heads={self._copy_heads}" if self._copy_heads else text

    def prepare(self, statistics: Statistics) -> None:
        super().prepare(statistics)
        if self._random and self._copy_heads and statistics.sample is not None:
            tokens, features = (each.to(self.target.device) for each in statistics.sample)
            copying.start_copying(self.head, self._copy_heads, tokens, features)

    def _from_files(self, files: Files, target: Target, *, dummy: bool) -> Eagle3Head:
        head = load_eagle3(files, target, self.head_class, taps=self._taps, dummy=dummy)
        self._require_as_stored("layers", self._layers, len(head.layers))
        return head

    def _to_files(self, head: Eagle3Head) -> tuple[Config, Tensors]:
        return export_eagle3(head, self.target, self._layout)

    def _serving(self, head: Eagle3Head, config: Config) -> Serving:
        limits = eagle3_limits(head, self.target, is_speculators=is_speculators(config))
        return Serving(head.family, CHAIN_DEPTH, list(limits))


def _shaped_for_copying(config: LlamaConfig) -> LlamaConfig:
    """A wide head keeps the target's attention heads, which engines can split as they do the target."""
    config = copy.deepcopy(config)
    rope: Any = config.rope_parameters
    rope["rope_theta"] = max(rope["rope_theta"], copying.ROPE_THETA)
    width = config.hidden_size
    if width <= _NARROW:
        wanted = (width + copying.COPIED_CHANNELS) // _NARROW_HEAD_SIZE
        divisors = [count for count in range(1, width + 1) if width % count == 0]  # Llama's config allows no other
        config.num_attention_heads = config.num_key_value_heads = min(divisors, key=lambda count: abs(count - wanted))
        config.head_dim = _NARROW_HEAD_SIZE
    return config


def _count_copy_heads(config: PreTrainedConfig, wanted: int | None) -> int:
    most = copying.most_copy_heads(config)
    if wanted is None:
        return min(most, copying.COPIED_CHANNELS // config.head_dim, config.num_key_value_heads // 3)
    if wanted > most:
        raise SpecloopError(f"drafter.copy_heads is {wanted}, and a head for this target has room for {most}")
    return wanted
