"""What the drafters with a head share: where their head comes from, and how it is made ready to train or decode."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from specloop.compat.torch import version_of
from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.user_code import blamed_on, load_function
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.base import TrainableDrafter
from specloop.drafters.batch import Statistics
from specloop.drafters.checkpoints.engines import Serving, require_engine
from specloop.drafters.checkpoints.files import Config, Files, Tensors, opened, require_replaceable, write
from specloop.drafters.checkpoints.layouts import require_head
from specloop.drafters.checkpoints.readings import Reading
from specloop.drafters.head import Head
from specloop.drafters.picking import StopRule
from specloop.drafters.ranking import commonest_rows
from specloop.drafters.reloading import probe, require_same_after_reload
from specloop.drafters.savings import require_integer_drafts
from specloop.errors import SpecloopError, require_choice, require_flag, require_int, require_number
from specloop.progress import advise
from specloop.target import Target
from specloop_kernels.native.blocks import ROUNDED_TYPES

H = TypeVar("H", bound=Head)
Source = str | os.PathLike[str]

# On a CPU, the whole of a large `lm_head` would cost more than the rest of a head.
_CPU_VOCAB_SIZE, _GPU_VOCAB_SIZE = 8192, 32000
_MOST_POSITIONS = 2**31 - 1


class HeadDrafter(TrainableDrafter, Generic[H]):
    """The base class of the built-in head drafters. It loads, trains and saves their networks.

    checkpoint        a hub id or a folder. Without one the head is fresh, and must be trained.
    load_format       "dummy" makes random weights, shaped by the checkpoint's config if there is one.
    vocab_size        the size of the draft vocabulary. A fresh head defaults to 8,192 on a CPU and 32,000 on a GPU.
                      A loaded head is trimmed to the tokens that the target's answers use most.
    quantization      "q8_0" or "q4_0" drafts with quantised weights, on a CPU.
    greedy            draft the likeliest tokens even for a sampled request.
    decay             each depth's weight in the loss, relative to the previous depth.
    head              a subclass of the family's network, or its "file.py:Class".
    context_limit     the longest text to draft for. Default: the target's context, or where dynamic RoPE would change.
    window            attend only to the last `window` positions. A fresh Eagle3 or block head trains and exports so.
    stop              a function `(logits, states) -> bool` for each row or node that ends a draft, or "file.py:name".
    config_overrides  keys to set in the checkpoint's config.json.
    engine            "vllm", "sglang" or "llama.cpp": refuse, before training, a head that this engine cannot serve.

    A loaded head is compact: it holds its weights once, as decoding reads them. `train()` makes them trainable again.
    Trimming and quantisation change only the copy that decodes. `head`, `save` and training use the original weights.
    """

    head: H
    head_class: type[H]
    reads_logits = False
    remembers: bool | None = False
    may_be_in_target = False  # whether the target's own files may hold its weights
    _layout = "auto"
    _taps: Sequence[int] | None = None

    def __init__(
        self,
        *,
        checkpoint: Source | None,
        revision: str | None,
        load_format: str,
        vocab_size: int | None,
        quantization: str | None = None,
        greedy: bool,
        decay: float,
        head: "str | type[H] | None" = None,
        context_limit: int | str | None = None,
        window: int | None = None,
        stop: str | StopRule | None = None,
        config_overrides: Mapping[str, Any] | None = None,
        engine: str | None = None,
    ) -> None:
        super().__init__()
        require_engine("drafter.engine", engine)
        self._serving_engine = engine
        self._advice = ""  # what the last save printed
        self._as_released = False  # whether a fresh head has an earlier release's default shape
        if not isinstance(config_overrides, Mapping | None):
            raise SpecloopError(
                f"drafter.config_overrides must map keys of config.json to values, got {config_overrides!r}"
            )
        if config_overrides and checkpoint is None and not self.may_be_in_target:
            raise SpecloopError(
                "drafter.config_overrides changes a checkpoint's config, so it needs drafter.checkpoint"
            )
        self._overrides = dict(config_overrides or {})
        if head is not None:
            kind: Any = load_function("drafter.head", head)
            if not (isinstance(kind, type) and issubclass(kind, self.head_class)):
                raise SpecloopError(
                    f"drafter.head must be a subclass of specloop.{self.head_class.__name__}, got {kind!r}"
                )
            self.head_class = kind
        if context_limit not in (None, "target"):
            require_int("drafter.context_limit, unless it is target,", context_limit, 1)
        self._context_limit = context_limit
        if window is not None:
            require_int("drafter.window", window, 1)
        self.window = window
        self._stop = None if stop is None else load_function("drafter.stop", stop)
        if stop is not None:
            self.capturable, self.remembers = False, None
        require_choice("drafter.load_format", load_format, ["auto", "dummy"])
        require_number("drafter.decay", decay, 0, 1, "between 0 and 1")
        require_flag("drafter.greedy", greedy)
        if vocab_size is not None:
            require_int("drafter.vocab_size", vocab_size, 1)
        if quantization is not None:
            require_choice("a head's drafter.quantization", quantization, ROUNDED_TYPES)
        self._quantization = quantization
        self._drafts_as_trained = False
        self._checkpoint = None if checkpoint is None else os.path.expanduser(str(checkpoint))  # noqa: PTH111
        self._revision = None if revision is None else str(revision)
        self._dummy = load_format == "dummy"
        self._vocab_size, self._greedy, self._decay = vocab_size, greedy, decay
        may_be_loaded = checkpoint is not None or self.may_be_in_target
        self.ranks_tokens = vocab_size is not None and may_be_loaded and not self._dummy
        self._target: Target | None = None
        self._origin: str | None = None  # the checkpoint that the head was last read from
        self._random = False  # whether the head has learned nothing
        self._borrowed_at = (0, 0)  # the target's weights version and layout version, when the head took its tables
        self._decoding: tuple[object, H] | None = None

    @property
    def name(self) -> str:
        return self.head_class.__name__ if self.head_class.is_changed() else super().name

    @abstractmethod
    def _fresh(self, target: Target) -> H: ...

    @abstractmethod
    def _from_files(self, files: Files, target: Target, *, dummy: bool) -> H: ...

    @abstractmethod
    def _to_files(self, head: H) -> tuple[Config, Tensors]: ...

    def _serving(self, head: H, config: Config) -> Serving | None:
        """How serving engines run the export that has this config. None if that is not known."""
        return None

    def _read(
        self, source: str, target: Target, overrides: Config, *, revision: str | None = None, dummy: bool = False
    ) -> H:
        if source == target.name:
            revision = revision or target.revision
        with opened(source, revision, f"a head for drafter={self.head_class.family}", overrides) as files:
            require_head(files.config, self.head_class)
            return self._from_files(files, target, dummy=dummy)

    def _source(self, target: Target) -> str | None:
        return self._checkpoint

    def _check_shape(self, shape: TreeShape) -> None: ...

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._bind(target)
        self._check_shape(shape)
        self._kept_rows()  # now, so that ranking the tokens counts as start-up

    def _bind(self, target: Target) -> None:
        if self._target is None:
            self._build(target)
        elif self._target.held_model is not target.held_model:
            raise SpecloopError(f"this {self.name} serves {self._target.name}; make a new drafter for another target")

    def _build(self, target: Target) -> None:
        if self._quantization is not None:
            require_integer_drafts(self._quantization, target.device, target.dtype)
            if target.runner.matmuls is None or not target.runner.matmuls.native:
                raise SpecloopError(
                    "a head runs on its target's matmuls, and drafter.quantization needs the native ones; "
                    "leave target.matmul and target.compile unset, and do not split the target"
                )
        if (source := self._source(target)) is not None:
            head = self._read(source, target, self._overrides, revision=self._revision, dummy=self._dummy)
            wanted = min(self._vocab_size or 0, target.vocab_size)
            if wanted > head.lm_head.out_features:
                self._require_as_stored("vocab_size", wanted, head.lm_head.out_features)
        else:
            vocabulary = DraftVocabulary.spread(self._draft_size(target), target.vocab_size)
            head = self._fresh(target).randomise().set_tables(target, vocabulary=vocabulary)
            if self._trains_with_window:
                head.set_window(self.window)
        self.head_class = type(head)  # a subclass may have built another
        self._target = target
        self._random = source is None or self._dummy
        self._adopt(head)
        self._origin = source
        self.needs_training = source is None and not self._dummy
        if not self.needs_training:
            self.compact()

    @property
    def _trains_with_window(self) -> bool:
        is_fresh = self._checkpoint is None and not self._dummy
        return self.window is not None and is_fresh and self.head_class.stores_window

    def match_training_state(self, is_stored_head: Callable[[], bool]) -> None:
        """Give a fresh head an earlier release's default shape, if a stored training began with that."""
        if not self.needs_training or is_stored_head():
            return
        head, self._as_released = self._held_head, True
        self._build(self.target)
        if not is_stored_head():
            self._as_released = False
            self._adopt(head)

    def _adopt(self, head: H) -> None:
        self.head, self.taps, self._decoding = head, head.taps, None
        self._borrowed_at = self.target.weights_version, self.target.layout_version
        self.provenance, self.findings = head.provenance, head.provenance.findings(self.target)
        own = head.config.max_position_embeddings
        targets = min(self.target.context_limit, _MOST_POSITIONS)
        dynamic = head.config.rope_parameters["rope_type"] == "dynamic"
        asked = self._context_limit or (own if dynamic else max(own, targets))
        self.context_limit = targets if isinstance(asked, str) else asked
        if dynamic and self.context_limit > own:
            raise SpecloopError(
                "drafter.context_limit cannot pass the length at which this head's dynamic RoPE changes"
            )

    def _kept_rows(self) -> Tensor | None:
        """The draft ids that decoding keeps; None for all."""
        head, size = self._held_head, self._vocab_size
        if size is None or size >= head.lm_head.out_features or self._drafts_as_trained:
            return None
        return commonest_rows(self.target, head.target_ids(), size, random=self._random)

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        if self._target is None:
            return None
        ids, rows = self._held_head.target_ids().cpu(), self._kept_rows()
        ids = ids if rows is None else ids[rows]
        return frozenset(ids.tolist()) if len(ids) < self._target.vocab_size else None

    def adapt_vocabulary(self, token_counts: Tensor) -> None:
        if self._kept_rows() is None:  # `drafter.vocab_size` trims by a ranking of its own
            self.widen()
            self.head.adapt_vocabulary(self.target, token_counts)

    def record_training(self, target: Target, prompt_hashes: Iterable[str]) -> None:
        super().record_training(target, prompt_hashes)
        self._random = False

    def make_trainable(self) -> None:
        self.widen()

    def make_compact(self) -> None:
        self.compact()

    @contextmanager
    def as_trained(self) -> Iterator[None]:
        """Draft, within this block, with no trimming or rounding, so that validation picks the same weights."""
        self._drafts_as_trained = True
        try:
            yield
        finally:
            self._drafts_as_trained = False

    @property
    def other_readings(self) -> Sequence[Reading]:
        """Other meanings that the checkpoint may have. Empty if it is unambiguous."""
        return self._held_head.other_readings

    @contextmanager
    def read_as(self, reading: Reading) -> Iterator[None]:
        """Draft, within this block, with the head that the checkpoint gives under one of `other_readings`."""
        assert self._origin is not None
        head, decoding, taps = self._held_head, self._decoding, self._taps
        overrides = self._overrides | dict(reading.overrides)
        try:
            self._taps = reading.taps or taps
            self._adopt(self._read(self._origin, self.target, overrides, revision=self._revision))
            self.compact()
            yield
        finally:
            self._adopt(head)
            self._decoding, self._taps = decoding, taps

    def _read_export(self, folder: str | Path) -> H:
        """The overrides are for the drafter's own checkpoint. An export states all that they settled."""
        return self._read(str(folder), self.target, self._overrides if self._is_checkpoint(folder) else {})

    def _is_checkpoint(self, folder: str | Path) -> bool:
        return self._checkpoint is not None and Path(self._checkpoint).resolve() == Path(folder).resolve()

    def _draft_size(self, target: Target) -> int:
        default = _CPU_VOCAB_SIZE if target.device.type == "cpu" else _GPU_VOCAB_SIZE
        return min(self._vocab_size or default, target.vocab_size)

    def _require_as_stored(self, key: str, given: object, stored: object) -> None:
        if given not in (None, stored):
            raise SpecloopError(f"drafter.{key} is {given}, but the checkpoint's is {stored}; leave it unset")

    def extra_repr(self) -> str:
        """What shapes training besides the weights' sizes. A run resumes only if it is unchanged."""
        text = f"checkpoint={self._checkpoint!r}, revision={self._revision!r}, dummy={self._dummy}, decay={self._decay}"
        if self._trains_with_window:
            text += f", window={self.window}"
        if self._overrides:
            text += f", config_overrides={self._overrides}"
        rope = self._target and getattr(self._target.held_model.config.get_text_config(), "rope_parameters", None)
        if rope and self._checkpoint is None and (full := rope.get("full_attention")):
            return text if full["rope_theta"] == 10000 else f"{text}, rope_theta={full['rope_theta']}"
        return text

    @property
    def target(self) -> Target:
        """The target that the drafter is attached to."""
        if self._target is None:
            raise SpecloopError(f"this {self.name} has no target yet; give it to an Engine first")
        return self._target

    @torch.no_grad()
    def prepare(self, statistics: Statistics) -> None:
        """Fit a fresh head to the training data. A loaded head keeps its vocabulary."""
        self.follow_weights()
        self.widen()
        if not self._random:
            return
        head = self.head.randomise()
        if head.vocabulary:
            commonest = DraftVocabulary.commonest(statistics.token_counts, len(head.vocabulary))
            head.set_tables(self.target, vocabulary=commonest)
        if hasattr(head, "fc"):  # a few channels of a residual stream are far larger than the rest
            head.feature_scale = 1 / statistics.feature_rms.clamp(min=1e-3 * float(statistics.feature_rms.median()))
        head.set_output_size(statistics.output_rms)
        self._decoding = None

    def train(self, mode: bool = True) -> Self:
        self._decoding = None  # a fused optimiser changes weights without a new version
        return super().train(mode)

    def compact(self) -> None:
        """Save memory by keeping only the copy of the weights that decoding uses.

        Saving still gives their exact values.
        """
        self._decoding = None
        self._held_head.compact(self.target)

    def widen(self) -> None:
        """Hold the weights in the type that they train in."""
        if self._target is not None:
            self._decoding = None
            self._held_head.widen()

    @property
    def _held_head(self) -> H:
        """`head` without a cost, to read from. On a CPU its weights may be packed, which `head` undoes."""
        return cast(H, super().__getattr__("head"))

    def __getattr__(self, name: str) -> Any:
        if name == "head":
            self._unpack()
        return super().__getattr__(name)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        """`parameters` and `modules` come through here, and their callers may write to the weights."""
        self._unpack()
        return super().named_modules(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        self.widen()
        with nullcontext() if self._target is None else self._held_head.loading():
            return super().load_state_dict(*arguments, **options)

    def _unpack(self) -> None:
        for child in self.children():
            if isinstance(child, Head):
                child.unpack()

    def check_export(self, folder: Path) -> None:
        if self._is_checkpoint(folder):
            raise SpecloopError(f"training would overwrite its own checkpoint, {folder}; use another run folder")
        require_replaceable(folder)
        if self._serving_engine is not None:
            self._require_served(self._serving_engine)
        if self._layout == "auto" and not self._held_head.is_changed() and not self._trains_with_window:
            return
        self.widen()
        own, expected = self.head, probe(self, self.target)
        with TemporaryDirectory() as trial, blamed_on(f"saving and reloading {self.name}"):
            self._write(Path(trial), torch.bfloat16, overwrite=False)
            try:
                self.head = self._read_export(trial)
                require_same_after_reload(self, self.target, expected)
            finally:
                self.head = own

    def _require_served(self, engine: str) -> Serving:
        require_engine("engine", engine)
        head = self._held_head
        serving = self._serving(head, self._to_files(head)[0])
        if serving is None:
            raise SpecloopError(f"specloop does not know how {engine} runs a head of {self.name}; name no engine")
        serving.require(engine)
        return serving

    def save(
        self,
        folder: str | Path,
        *,
        dtype: torch.dtype = torch.bfloat16,
        overwrite: bool = False,
        engine: str | None = None,
    ) -> None:
        """Export the head, and print the commands that serve it.

        With an `engine`, "vllm", "sglang" or "llama.cpp", it refuses a head that would not run there as it was trained.
        """
        if engine is None:
            engine = self._serving_engine
        if engine is not None:
            self._require_served(engine)
        path = Path(folder).expanduser().resolve()
        config = self._write(path, dtype, overwrite=overwrite)
        if (serving := self._serving(self._held_head, config)) is not None:
            self._advise(self._how_to_serve(serving, path, engine))

    def _how_to_serve(self, serving: Serving, folder: Path, engine: str | None) -> str:
        return serving.advice(folder, self.target, engine)

    def _advise(self, advice: str) -> None:
        if advice != self._advice:
            advise(advice)
        self._advice = advice

    def _write(self, folder: Path, dtype: torch.dtype, *, overwrite: bool) -> Config:
        provenance = self.provenance.to_export(self.target)
        config, tensors = self._to_files(self._held_head)
        write(folder, config, tensors, provenance, dtype=dtype, overwrite=overwrite)
        return config

    def load(self, folder: str | Path) -> None:
        self._adopt(self._read_export(folder))
        self._origin = str(folder)
        self.needs_training = self._random = False
        self.compact()
        self._kept_rows()  # now, and not in a timed call

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        if self.needs_training:
            raise SpecloopError(
                f"this {self.name} has no weights: train it, give it a checkpoint, or ask for load_format=dummy"
            )
        versions = self._versions(), sequences.backend
        if self._decoding is None or self._decoding[0] != versions:
            rows = self._kept_rows()
            quantization = None if self._drafts_as_trained else self._quantization
            with torch.inference_mode(False), torch.no_grad():
                decoder = self._held_head.for_decoding(
                    self.target, sequences.backend, rows=rows, quantization=quantization
                )
            self._decoding = versions, decoder
        self.execution_note = self._decoder.slowdown

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow_weights(self) -> None:
        target = self.target
        weights_version, layout_version = self._borrowed_at
        if weights_version == target.weights_version:
            return
        head = self._held_head
        matmuls = target.runner.matmuls
        packs = matmuls is not None and bool(matmuls.names)
        copies_tables = packs or self._kept_rows() is not None
        if layout_version == target.layout_version and not copies_tables and not head.is_changed():
            head.update_borrowed_tables(target)
        else:
            was_compact = head.is_compact
            self.widen()
            head.borrow_tables_again(target)
            if was_compact:
                self.compact()
        self._borrowed_at = target.weights_version, target.layout_version

    def _versions(self) -> list[int]:
        head = self._held_head
        trained = [version_of(weight) for weight in head.parameters() if weight.requires_grad]
        return [head.is_compact, self._drafts_as_trained, *trained]

    def weights_revision(self) -> object:
        return self._decoding, self._versions()

    @property
    def _decoder(self) -> H:
        """The head as it decodes. It is remade whenever the weights have changed."""
        assert self._decoding is not None
        return self._decoding[1]
