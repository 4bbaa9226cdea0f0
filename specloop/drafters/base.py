"""The interface of every drafter."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Constraint, StaticTree, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters.batch import Statistics, TrainingBatch
from specloop.drafters.configuration import Configuration, configuring
from specloop.drafters.overwriting import require_no_other_weights
from specloop.drafters.own_files import keeping_provenance
from specloop.drafters.provenance import Provenance
from specloop.errors import SpecloopError
from specloop.findings import Finding
from specloop.storage import check_format, replacing, save_sealed
from specloop.target import KVCache, Target, TargetOutput

_WEIGHTS_FORMAT = "1"
_DECLARED = (
    "taps",
    "target_kv_layers",
    "context_limit",
    "backlog",
    "on_host",
    "capturable",
    "observes_packed",
    "reads_logits",
    "guided_decoder",
    "uses_target_state",
)
_HOOKS = ("start_request", "observe_prompt", "observe_packed", "catch_up", "propose", "observe", "end_request")


class Drafter(ABC):
    """The base class of drafters. Only `propose` is required.

    The hooks are defined in the order in which the engine calls them. A subclass may set these attributes:

    taps               the target's hidden states that it reads, as indices into transformers' `hidden_states`.
    target_kv_layers   the target's layers whose keys and values it reads, as a `TargetKV`.
    context_limit      the longest text that it can draft for. A longer request continues without drafts.
    backlog            how many steps a policy may skip before `catch_up` must be called. None means any number.
    on_host            whether it reads device values on the host while it drafts.
    capturable         whether a CUDA graph may hold `propose` and `observe`. They must then run the same ops at every
                       step, update their state in place, leave idle rows alone, and accept a batch's first rows.
    observes_packed    whether `observe_packed` can replace `observe_prompt`, so that a graph can hold a prefill.
    reads_logits       whether `observe` reads `output.logits`. If not, the logits are not gathered.
    remembers          whether one request can change the drafts of another. None means unknown. See docs/replay.md.
    uses_target_state  whether it drafts in the target's own cache, which then gets room for the draft nodes.
    needs_static_tree  whether it lacks the probabilities that a dynamic tree ranks nodes by.
    ranks_tokens       whether `attach` may trim a vocabulary to the target's commonest tokens. A split target counts
                       those tokens beforehand.
    engine             an engine that it owns. `warm_up`, `release_graphs`, `sleep`, `wake` and `close` are forwarded.
    guided_decoder     replaces the target's grammar as `Budget.constrain`, for guided requests.
    execution_note     a note for the results, if its model runs slower than it could.
    findings           `Finding`s that qualify a run's figures. They are read when the run has ended.
    """

    taps: tuple[int, ...] = ()
    target_kv_layers: tuple[int, ...] = ()
    context_limit: int | None = None
    backlog: int | None = None
    on_host: bool = False
    capturable: bool = False
    observes_packed: bool = True
    reads_logits: bool = False
    remembers: bool | None = None
    uses_target_state: bool = False
    needs_static_tree: bool = False
    ranks_tokens: bool = False
    engine: Any  # no default, which would hide one that is a module
    guided_decoder: Constraint | None = None
    execution_note: str = ""
    findings: Sequence[Finding] = ()
    _allocated: tuple[str, ...] = ()  # the attributes that `allocate` sets

    def __init_subclass__(cls) -> None:
        """A subclass that overrides a hook does not inherit its parent's claims about that hook."""
        super().__init_subclass__()
        for claim, hooks, unclaimed in (
            ("capturable", ("propose", "observe"), False),
            ("observes_packed", ("observe_prompt",), False),
            ("reads_logits", ("observe",), True),
            ("remembers", _HOOKS, cls.remembers or None),
        ):
            nearest = next(each for each in cls.__mro__ if {claim, *hooks} & vars(each).keys())
            if claim not in vars(nearest):
                setattr(cls, claim, unclaimed)

    @property
    def name(self) -> str:
        """The drafter's name in results and error messages."""
        return type(self).__name__

    @property
    def trained_prompts(self) -> frozenset[str]:
        """Hashes of the training prompts, so that an evaluation on any of them can warn."""
        return frozenset()

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        """The target's token ids that the drafter can propose, or None for all.

        The results give their share of the output as `vocabulary_coverage`.
        """
        return None

    def default_depth(self, target: Target) -> int | None:
        """The depth of the chain to draft when the engine is given no tree. None means 4.

        It is called before `attach`.
        """
        return None

    def attach(self, target: Target, shape: TreeShape) -> None:
        """Called when an engine is built. Load whatever depends on the target, or raise to refuse it."""

    def warm_up(self) -> None:
        """Called before the engine's first call. Its time counts as start-up."""
        self._tell_engine("warm_up")

    def follow_weights(self) -> None:
        """Called when the target's weights may have changed. Renew any copies if `target.weights_version` has risen.

        That is at the start of each call, and when the engine is refreshed.
        """

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        """Called when the engine has made new buffers. Size yours by `len(sequences)` and `sequences.max_length`."""

    def start_request(self, sequences: Sequences, row: int) -> None:
        """Called when a request takes this row. Clear the previous request's state."""

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        """Called when the target has prefilled `sequences.tokens[rows, span]`. `features` is [rows, span, taps * H]."""

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        """Replaces `observe_prompt` on a GPU, for all of a step's chunks at once. `features` is [T, taps * H]."""

    def prompt_pools(self) -> Sequence[KVCache]:
        """The drafter's KV caches, for the prefix cache to store.

        Return them only if they hold everything that a prompt leaves in the drafter.

        By default there are none, and a cached prefix is shown to `observe_prompt` like any other.
        """
        return ()

    def skip_prompt(self, sequences: Sequences, row: int, length: int, features: Tensor | None) -> None:
        """Called in place of `observe_prompt` when the prefix cache has restored the row's first `length` tokens.

        `features` [taps * H] are those of the last restored token.
        """

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        """Called when a policy has skipped drafting, so that the drafter can read the tokens that it missed.

        `propose` was left out of the last `missed` steps. `observe` was still called at each.
        """

    @abstractmethod
    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        """Return a draft tree for each row, rooted at `sequences.roots`.

        A tree may be smaller than the budget, or only a root. Idle rows are ignored.
        """

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        """Called when a step is committed. `verdict.path` indexes the accepted nodes of `output`."""

    def end_request(self, sequences: Sequences, row: int) -> None:
        """Called when the request in this row has finished, been cancelled or failed."""

    def forget_requests(self) -> None:
        """Called when an evaluation or a replay begins. Forget earlier requests, so that all runs start alike."""

    def isolate_requests(self) -> None:
        """Called when a server starts. From then on, no request's text may affect another request's drafts.

        By default it raises if the drafter `remembers`, or if that is unknown and it defines `forget_requests`.
        """
        if self.remembers or (self.remembers is None and type(self).forget_requests is not Drafter.forget_requests):
            raise refusal_to_isolate(self)

    def release_graphs(self) -> None:
        """Called when the engine has freed its CUDA graphs, as it does before `sleep` and `close`."""
        self._tell_engine("release_graphs")

    def sleep(self) -> None:
        """Free device memory. `wake` and `allocate` are called before the next request."""
        self._tell_engine("sleep")
        self._free()

    def wake(self) -> None:
        """Called when the engine resumes after `sleep`."""
        self._tell_engine("wake")

    def close(self) -> None:
        """Called when the engine is closed. Free all resources."""
        self._tell_engine("close")
        self._free()

    def weights_revision(self) -> object:
        """A value that changes whenever new weights make the engine's buffers and CUDA graphs stale."""
        return None

    def _tell_engine(self, hook: str) -> None:
        """An owned engine may be any library's, and have only some of these methods."""
        if method := getattr(getattr(self, "engine", None), hook, None):
            method()

    def _free(self) -> None:
        for name in self._allocated:
            vars(self).pop(name, None)

    def _within_limit(self, sequences: Sequences) -> Tensor:
        """[B] bool: the rows that it may yet be asked to draft for."""
        limit = self.context_limit
        return sequences.active if limit is None else sequences.active & (sequences.lengths < limit)

    def _fixed(self, shape: TreeShape) -> StaticTree:
        """For a drafter that has no probabilities."""
        if not isinstance(shape, StaticTree):
            raise SpecloopError(
                f"tree=dynamic and best_first rank nodes by draft probability, and drafter {self.name} has none; "
                "use tree=chain or tree=static"
            )
        return shape


def overrides_prompt_hooks(drafter: Drafter, parent: type) -> bool:
    """Whether the drafter does anything with a prompt that `parent` does not."""
    hooks = ("observe_prompt", "observe_packed")
    return any(getattr(type(drafter), hook) is not getattr(parent, hook) for hook in hooks)


def refusal_to_isolate(drafter: Drafter) -> SpecloopError:
    return SpecloopError(
        f"drafter {drafter.name} remembers earlier requests, so one client's text could reach another. Make it a class "
        "with an `isolate_requests` method, or set serve.share_drafter_memory=true"
    )


class TrainableDrafter(Drafter, nn.Module):
    """A drafter that is also an `nn.Module`. Create its layers in `attach`, and define its `loss`.

    checkpoint      a folder that `save` wrote. Every subclass takes this argument, unless it has its own of that name.
                    The other arguments then default to the saved ones, and the weights are loaded after `attach`.
    has_own_format  whether it is, or extends, a built-in drafter with its own `save` and `checkpoint`.
    needs_training  whether the command line trains it before decoding.
    default_rate_factor  scales the learning rate, unless the user has set one.
    provenance      what it was trained for and on. `save` and `load` keep it with the weights.
    """

    needs_training: bool = True
    default_rate_factor: float = 1.0
    provenance = Provenance()
    specloop_configuration = Configuration()
    has_own_format: ClassVar[bool] = False
    __as_written__: ClassVar[dict[str, object]]  # the members that were replaced, for `members_as_written`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        methods = keeping_provenance(cls)
        if cls.__module__.startswith("specloop."):
            cls.has_own_format |= "save" in vars(cls)
        elif not cls.has_own_format:
            methods |= configuring(cls)
        if methods:
            cls.__as_written__ = {name: vars(cls).get(name) for name in methods}
        for name, method in methods.items():
            setattr(cls, name, method)

    def __init__(self, *, checkpoint: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.specloop_configuration = Configuration.of_checkpoint(checkpoint)

    def default_depth(self, target: Target) -> int | None:
        """The depth that the `checkpoint` was trained with, if there is a checkpoint."""
        saved = self.specloop_configuration.saved
        return None if saved is None else saved.depth

    @property
    def trained_prompts(self) -> frozenset[str]:
        return self.provenance.prompts

    def record_training(self, target: Target, prompt_hashes: Iterable[str]) -> None:
        """Record that the drafter has been trained for this target, on the prompts with these hashes."""
        self.provenance = self.provenance.trained(target, prompt_hashes)

    def make_trainable(self) -> None:
        """Called before `loss`. Undo any packing or narrowing of the weights that was done for decoding."""

    def match_training_state(self, is_stored_head: Callable[[], bool]) -> None:
        """Called before a stored run resumes. If `is_stored_head()` is false, try the defaults of earlier releases."""

    def make_compact(self) -> None:
        """Called when training has ended and the export is loaded back. Put the weights in their form for decoding."""

    def as_trained(self) -> AbstractContextManager[None]:
        """A context that training runs in. Inside it, draft without trimming or quantising the weights."""
        return nullcontext()

    def prepare(self, statistics: Statistics) -> None:
        """Called before training, with the data's statistics. Set whatever is not learned by gradients."""

    def adapt_vocabulary(self, token_counts: Tensor) -> None:
        """Called before an online update, so that a reduced vocabulary can take in the commonest tokens.

        `token_counts` is [V].
        """

    @abstractmethod
    def loss(self, batch: TrainingBatch) -> Tensor:
        """The loss, summed over the batch's positions. The trainer divides it by the number of answer tokens."""

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the weights and the config to `folder`. It replaces other weights only if `overwrite` is set."""
        path = Path(folder) / "model.safetensors"
        with replacing(path) as scratch:
            save_sealed(save_model, self, scratch, {"specloop_format": _WEIGHTS_FORMAT, **self.provenance.metadata()})
            if not overwrite:
                require_no_other_weights(path, scratch)
        self.specloop_configuration.write(self, path.parent)

    def load(self, folder: str | Path) -> None:
        """Load the weights that `save` wrote. The drafter must be attached to a target."""
        path = Path(folder) / "model.safetensors"
        check_format(path, _WEIGHTS_FORMAT)
        try:
            load_model(self, path)
        except RuntimeError as error:
            raise SpecloopError(f"{path} does not fit drafter {self.name}: {' '.join(str(error).split())}") from error
        self.needs_training, self.provenance = False, Provenance.read(path)
        self.eval()

    def check_export(self, folder: Path) -> None:
        """Raise before training if `save` would refuse this folder afterwards."""
        checkpoint = self.specloop_configuration.checkpoint
        if checkpoint is not None and checkpoint.resolve() == folder.resolve():
            raise SpecloopError(f"training would overwrite its own checkpoint, {folder}; use another run folder")


class WrappedDrafter(Drafter):
    """Stands in for `inner`, which another engine has attached, to watch or time some of its hooks."""

    def __init__(self, inner: Drafter) -> None:
        self.inner = inner
        for declared in _DECLARED:
            setattr(self, declared, getattr(inner, declared))
        if type(self).observe_prompt is not WrappedDrafter.observe_prompt:  # it watches that hook
            self.observes_packed = False

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def trained_prompts(self) -> frozenset[str]:
        return self.inner.trained_prompts

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        return self.inner.draftable_tokens

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        self.inner.allocate(sequences, shape)

    def start_request(self, sequences: Sequences, row: int) -> None:
        self.inner.start_request(sequences, row)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        self.inner.observe_prompt(sequences, rows, span, features)

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        self.inner.observe_packed(sequences, prompts, features)

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        self.inner.catch_up(sequences, missed)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return self.inner.propose(sequences, budget)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        self.inner.observe(sequences, output, verdict)

    def end_request(self, sequences: Sequences, row: int) -> None:
        self.inner.end_request(sequences, row)

    def forget_requests(self) -> None:
        self.inner.forget_requests()

    def follow_weights(self) -> None:
        self.inner.follow_weights()

    def weights_revision(self) -> object:
        return self.inner.weights_revision()
