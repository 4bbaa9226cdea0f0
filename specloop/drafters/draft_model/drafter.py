"""The drafter around a language model."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.caching import CachingDrafter, DrafterCache, NewTokens
from specloop.drafters.draft_model.rereading_cache import RereadingCache
from specloop.drafters.draft_model.student import (
    StudentLoss,
    export,
    require_exportable,
    stored_provenance,
    trainable_copy,
)
from specloop.drafters.draft_model.weights import DraftWeights, Source
from specloop.drafters.picking import Level, draft_tree
from specloop.errors import SpecloopError, require_flag, require_int
from specloop.target import Target
from specloop.target.quantization import Quantization

# The default learning rate is multiplied by this width over the model's, since a wider model has more to lose.
_FULL_RATE_WIDTH = 8


class DraftModel(CachingDrafter):
    """A drafter that is a smaller language model.

    `name` is a model, a `Target`, or a hub id, folder or GGUF file to load with the target's device and dtype.

    For a sampled request it samples in the way that suits the verifier, unless `greedy` makes it always draft its
    likeliest tokens. With another tokenizer than the target's, it reads the text in its own tokens, and drafts the
    tokens that both tokenizers have. Training distils a copy, `student`, and exports an ordinary transformers folder.

    quantization  as for `Target.from_pretrained`. A model or a `Target` takes q8_0 or q4_0, and a copy of it drafts.
    vocab_size    keep this many rows of its `lm_head`: the tokens that the target's own answers use most.
    window        read at most this many tokens: the text's first four and its last, from position 0. The text may
                  then outgrow the model's context. It drafts on the host, outside CUDA graphs.
    """

    capturable, observes_packed, remembers = True, True, False
    needs_training = False
    backlog = None

    def __init__(
        self,
        name: str | os.PathLike[str] | PreTrainedModel | Target,
        *,
        revision: str | None = None,
        load_format: str = "auto",
        greedy: bool = False,
        trust_remote_code: bool = False,
        quantization: Quantization = None,
        vocab_size: int | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        require_flag("drafter.greedy", greedy)
        if window is not None:
            require_int("drafter.window", window, 2)
        self.window = window
        self._source = Source(name, revision, load_format, trust_remote_code, quantization, vocab_size)
        self._origin = Path(name).expanduser() if isinstance(name, str | os.PathLike) else None
        self._greedy = greedy
        self.student: PreTrainedModel | None = None
        self.ranks_tokens = vocab_size is not None and load_format != "dummy"
        self._attached: DraftWeights | None = None
        self._claims: tuple[bool, bool, bool] | None = None  # its own, while a `RereadingCache` overrules them

    @property
    def source(self) -> Source:
        """The model as it was given, and how it is loaded."""
        return self._source

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        vocabulary = None if self._attached is None else self._attached.vocabulary
        return None if vocabulary is None else frozenset(vocabulary.ids.tolist())

    @property
    def _weights(self) -> DraftWeights:
        if self._attached is None:
            raise SpecloopError("this DraftModel has not loaded its model yet; give it to an Engine first")
        return self._attached

    @property
    def _rereads(self) -> bool:
        return self._weights.translation is not None or self.window is not None

    def attach(self, target: Target, shape: TreeShape) -> None:
        if self._attached is None:
            self._attached = DraftWeights(self._source, target)
            if self.student is None:
                self.provenance = stored_provenance(self._attached.model)
        elif self._attached.target is not target:
            weights, self._attached = self._attached, None  # so that a refused pairing leaves nothing half made
            weights.serve(target)
            self._attached = weights
        model = self._attached.model
        if self.window is not None and model.new_cache(slots=1, positions=1).recurrent:
            raise SpecloopError(f"drafter.window cannot serve {model.name}: a recurrent layer cannot drop old tokens")
        self._declare()

    def _declare(self) -> None:
        weights = self._weights
        self.execution_note = weights.model.runner.slowdown and weights.model.execution
        self.context_limit = weights.context_limit
        if self.provenance.target_sample:  # it was distilled, perhaps for another target
            self.findings = self.provenance.findings(weights.target)
        if self._claims is not None:
            self.on_host, self.capturable, self.observes_packed = self._claims
            self._claims = None
        if self._rereads:
            self._claims = self.on_host, self.capturable, self.observes_packed
            self.on_host, self.capturable, self.observes_packed = True, False, False
            self.context_limit = None  # it reads the end of a longer text

    def follow_weights(self) -> None:
        if self.student is None or self._source.model is self.student:
            self._weights.follow()
        else:
            self._draft_from(self.student, self._weights.model.tokenizer)

    @torch.inference_mode(False)
    def _draft_from(self, model: Path | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        source = replace(self._source, model=model, revision=None, load_format="auto", tokenizer=tokenizer)
        self._attached = DraftWeights(source, self._weights.target)
        self._source = source
        self._declare()

    def weights_revision(self) -> object:
        return self._weights.revision

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        weights = self._weights
        if self._rereads:
            self.cache = RereadingCache(weights, sequences, shape, self.window)
        else:
            self.cache = DrafterCache(sequences, shape, weights.model)
        # A target with a padded head can emit ids that this model lacks. Any stand-in keeps the output right.
        self._known_size = weights.known_size if weights.known_size < sequences.vocab_size else None

    def read(self, new: NewTokens) -> None:
        new.run(self._weights.model, score=False, known_size=self._known_size)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        cache, weights, vocab_size = self.cache, self._weights, sequences.vocab_size

        def score(level: Level) -> Tensor:
            if isinstance(cache, RereadingCache):
                logits = cache.score(sequences, level)
            else:
                known_size = None if level.depth else self._known_size
                logits = cache.level(sequences, level).run(weights.model, known_size=known_size)
            return logits if logits.shape[2] <= vocab_size else logits[..., :vocab_size]

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=weights.vocabulary)

    def make_trainable(self) -> None:
        if self.student is None:
            self.student = trainable_copy(self._weights)
        self._student_loss = StudentLoss(self._weights)
        if self._source.load_format != "dummy":
            width = self.student.config.get_text_config().hidden_size
            self.default_rate_factor = min(_FULL_RATE_WIDTH / width, 1.0)

    def make_compact(self) -> None:
        if self._source.model is not self.student:
            self.student = None

    def loss(self, batch: TrainingBatch) -> Tensor:
        if self.student is None:
            self.make_trainable()
        assert self.student is not None
        return self._student_loss(self.student, batch)

    def extra_repr(self) -> str:
        return f"greedy={self._greedy}, quantization={self._source.quantization}, vocab_size={self._source.vocab_size}"

    def check_export(self, folder: Path) -> None:
        if self._origin is not None and self._origin.resolve() == folder.resolve():
            raise SpecloopError(f"training would overwrite its own draft model, {folder}; use another run folder")
        require_exportable(self._whole_model(), self._tokenizer())

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the whole model and its tokenizer as a transformers folder, neither trimmed nor quantised."""
        export(self._whole_model(), self._tokenizer(), self.provenance, Path(folder).expanduser(), overwrite=overwrite)

    def load(self, folder: str | Path) -> None:
        """Draft with the model in `folder` from now on. The drafter must be attached."""
        self._draft_from(Path(folder).expanduser().absolute())
        self.student, self.provenance = None, stored_provenance(self._weights.model)
        self._declare()

    def _whole_model(self) -> PreTrainedModel:
        return trainable_copy(self._weights) if self.student is None else self.student

    def _tokenizer(self) -> PreTrainedTokenizerBase | None:
        """A model without one has the target's ids."""
        own = self._weights.model.tokenizer
        return self._weights.target.tokenizer if own is None else own
