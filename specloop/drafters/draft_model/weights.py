"""The model that drafts: loaded or the user's, trimmed and rounded if asked, and matched to a target's tokens."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.quantization_config import QuantizationConfigMixin

from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.draft_model.translation import Spelling, Translation, have_same_ids
from specloop.drafters.ranking import commonest_rows
from specloop.drafters.savings import keep_rows, require_integer_drafts, round_weights
from specloop.errors import SpecloopError, require_choice, require_int
from specloop.target import Target
from specloop.target.adapters import unwrapped
from specloop.target.loading import load_model, load_tokenizer
from specloop.target.packed import sharing_tensors
from specloop.target.quantization import SCHEMES, Quantization
from specloop.target.snapshot import Snapshot
from specloop_kernels.native.blocks import ROUNDED_TYPES


@dataclass(frozen=True)
class Source:
    """`DraftModel`'s settings for its model. `tokenizer` is that of a model that has none stored with it."""

    model: str | os.PathLike[str] | PreTrainedModel | Target
    revision: str | None = None
    load_format: str = "auto"
    trust_remote_code: bool = False
    quantization: Quantization = None
    vocab_size: int | None = None
    tokenizer: PreTrainedTokenizerBase | None = None

    def __post_init__(self) -> None:
        if self.vocab_size is not None:
            require_int("drafter.vocab_size", self.vocab_size, 1)
        if not isinstance(self.quantization, Mapping | QuantizationConfigMixin | None):
            require_choice("drafter.quantization", self.quantization, [*ROUNDED_TYPES, *SCHEMES])
        if self.quantization not in (None, *ROUNDED_TYPES) and not isinstance(self.model, str | os.PathLike):
            raise SpecloopError(
                "this drafter.quantization acts at load, so it needs a hub id or a folder; a model takes q8_0 or q4_0"
            )

    @property
    def hub(self) -> dict[str, Any]:
        revision = None if self.revision is None else str(self.revision)
        return {"revision": revision, "trust_remote_code": self.trust_remote_code}


class DraftWeights:
    """The model that drafts, and how its tokens map to the target's.

    model        what drafts.
    known_size   how many token ids it reads.
    translation  between the two tokenizers, or None if it has the target's ids.
    vocabulary   the target's tokens that it drafts, or None for all.
    columns      where those lie among the model's logits, if it has others too.
    """

    def __init__(self, source: Source, target: Target) -> None:
        self.source, self.target = source, target
        self._copied: Snapshot | int | None = None  # the user's model when copied, or its weights version
        self.translation: Translation | None = None
        self._build()

    @property
    def context_limit(self) -> int:
        exact = self.model.exact_length
        return min(self.model.context_limit, exact[0]) if exact else self.model.context_limit

    @property
    def revision(self) -> object:
        return self._built, self.model.weights_version

    def serve(self, target: Target) -> None:
        """Draft for another target."""
        self.target, self.translation = target, None
        if self.source.vocab_size is None:
            self._match(self.model.name, self.model.tokenizer, self.model.vocab_size)
            self._check()
        else:
            self._build()

    def follow(self) -> None:
        """Take up any change to the user's model."""
        if self._copied is None:
            if self.model.is_stale():
                self.model.refresh_weights()
        elif self._original_has_changed():
            self._build()

    def _build(self) -> None:
        given, quantization = self.source.model, self.source.quantization
        if quantization in ROUNDED_TYPES:
            place = self.target if isinstance(given, str | os.PathLike) else given
            require_integer_drafts(str(quantization), place.device, place.dtype)
        if isinstance(given, str | os.PathLike):
            self.model = self._load(given)
        elif quantization is None and self.source.vocab_size is None:
            self.model = given if isinstance(given, Target) else Target(given, tokenizer=self.source.tokenizer)
        else:
            self.model = self._cheaper_copy(given)
        self._built = object()  # tells this model from every earlier one
        if self.source.vocab_size is None:
            self._match(self.model.name, self.model.tokenizer, self.model.vocab_size)
        self._check()

    def _check(self) -> None:
        model, target = self.model, self.target
        if model.device != target.device:
            raise SpecloopError(f"the draft model is on {model.device}, and the target on {target.device}")
        if self.vocabulary is not None and self.columns is None and model.vocab_size != len(self.vocabulary):
            raise SpecloopError(f"drafter.vocab_size cannot trim {model.name}: its logits are not its lm_head's")
        if self.translation is not None and model.new_cache(slots=1, positions=1).recurrent:
            raise SpecloopError(
                f"the draft model {model.name} needs the target's tokenizer: with another, its last tokens change as "
                "the text grows, and the state of its recurrent layers cannot go back"
            )

    def _load(self, name: str | os.PathLike[str]) -> Target:
        source = self.source
        options: dict[str, Any] = {"load_format": source.load_format, "quantization": source.quantization}
        options |= {"device": self.target.device, "dtype": self.target.dtype}
        if source.vocab_size is None:
            return Target.from_pretrained(name, **options, **source.hub)
        name = os.path.expanduser(name)  # noqa: PTH111 - pathlib would rewrite a hub id
        model = load_model(name, matmul="auto", **options, **source.hub)
        tokenizer = load_tokenizer(name, **source.hub)
        self._trim(model, tokenizer)  # before it is lowered, which then happens once
        return _OwnedTarget(model, tokenizer=tokenizer)

    @torch.inference_mode(False)
    def _cheaper_copy(self, given: PreTrainedModel | Target) -> Target:
        """New modules around the user's tensors, but for those that are trimmed or rounded."""
        original = given.held_model if isinstance(given, Target) else unwrapped(given)
        model, tokenizer = sharing_tensors(original), self._tokenizer_of(given)
        self._trim(model, tokenizer)
        if self.source.quantization is not None:
            round_weights(model, str(self.source.quantization))
        cheaper = Target(model, tokenizer=tokenizer)
        self._copied = given.weights_version if isinstance(given, Target) else Snapshot(original)
        return cheaper

    def _tokenizer_of(self, given: PreTrainedModel | Target) -> PreTrainedTokenizerBase | None:
        if self._copied is not None:
            return self.model.tokenizer
        if isinstance(given, Target):
            return given.tokenizer
        if self.source.tokenizer is not None or not (name := unwrapped(given).name_or_path):
            return self.source.tokenizer
        return load_tokenizer(name, trust_remote_code=False)

    def _match(self, name: str, tokenizer: PreTrainedTokenizerBase | None, size: int) -> None:
        """Find the target's tokens among the `size` that the model has."""
        target = self.target
        self.known_size = size
        self.vocabulary: DraftVocabulary | None = None
        self.columns: Tensor | None = None
        if tokenizer is None or target.tokenizer is None or have_same_ids(tokenizer, target.tokenizer):
            return
        if self.translation is None:
            self.translation = Translation(Spelling(target.tokenizer, target.vocab_size), Spelling(tokenizer, size))
        shared = self.translation.shared
        if not shared:
            raise SpecloopError(f"the draft model {name} and the target {target.name} have no token in common")
        self.vocabulary = DraftVocabulary.of(torch.tensor(list(shared), device=target.device), target.vocab_size)
        self.columns = torch.tensor(list(shared.values()), device=target.device)

    def _trim(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        target, kept_size = self.target, self.source.vocab_size
        if kept_size is None:
            return
        lm_head = model.get_output_embeddings()
        self._match(str(model.name_or_path), tokenizer, getattr(lm_head, "out_features", target.vocab_size))
        ids = rows = torch.arange(min(self.known_size, target.vocab_size), device="cpu")
        if self.vocabulary is not None and self.columns is not None:
            ids, rows = self.vocabulary.ids.cpu(), self.columns.cpu()
        if kept_size >= len(ids):
            return
        kept = commonest_rows(target, ids, kept_size, random=self.source.load_format == "dummy")
        keep_rows(lm_head, rows[kept])
        self.vocabulary, self.columns = DraftVocabulary.of(ids[kept].to(target.device), target.vocab_size), None

    def _original_has_changed(self) -> bool:
        if isinstance(self._copied, Snapshot):
            return self._copied.differs()
        given = self.source.model
        assert isinstance(given, Target)
        if given.is_stale():
            given.refresh_weights()
        return given.weights_version != self._copied


class _OwnedTarget(Target):
    """A target whose model nobody else holds, like one from `from_pretrained`."""

    _owns_model = True
