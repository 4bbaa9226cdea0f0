"""The target's distribution at training tokens, recovered from its last hidden state, and the loss against it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from specloop.core.batch import Statistics, TrainingBatch
from specloop.core.masks import select, upload, upload_mask
from specloop.core.user_code import blamed_on
from specloop.core.vocabulary import DraftVocabulary
from specloop.errors import SpecloopError
from specloop.rollouts.text import Text, storage_dtype
from specloop.target import Target
from specloop.target.matmul import PACKERS, works_here
from specloop.training.loader import Collator, HostBatch
from specloop.training.settings import Training
from specloop_kernels import distillation_loss

_TEXTS_FOR_SIZES = 64
_COVERAGE_ROWS = 256


class _Readout(NamedTuple):
    """The rows of the target's `lm_head` that a drafter predicts, and [V] bool: which those are."""

    weight: Tensor
    bias: Tensor | None
    kept: Tensor | None
    matmul: Callable[[Tensor], Tensor] | None = None  # over a packed copy of them


@torch.no_grad()
def _readout(target: Target, vocabulary: DraftVocabulary | None) -> _Readout:
    head: Any = target.held_model.get_output_embeddings()
    weight, bias = target.table(head), head.bias() if callable(head.bias) else head.bias  # torch.ao's is a method
    if vocabulary is None:
        return _Readout(weight, bias, None)
    weight, bias = weight[vocabulary.ids], None if bias is None else bias[vocabulary.ids]
    # On an AMD CPU, `linear` takes three times as long as oneDNN.
    packs = weight.device.type == "cpu" and weight.dtype == torch.float32 and works_here("onednn")
    return _Readout(weight, bias, vocabulary.t2d, PACKERS["onednn"](weight, bias) if packs else None)


class Teacher:
    """Makes batches, and counts by depth the drafts that they are asked to judge.

    collate  reads texts into a `HostBatch`, which a `Loader` does ahead of time.
    """

    def __init__(self, target: Target, taps: Sequence[int], training: Training, backend: str) -> None:
        self._target, self._training, self._backend = target, training, backend
        self.taps = (*taps, target.layer_count)
        self._dtype = torch.promote_types(target.dtype, torch.float32)
        self.collate = Collator(target, taps, self._dtype)
        self._right: dict[int, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.int64, device=target.device))
        self._drafts = Counter[int]()
        self._uploaded: torch.cuda.Event | None = None
        self._whole = _readout(target, None)
        # Kept for the last vocabulary alone, in case a drafter makes a new one at each call.
        self._reduced = lru_cache(maxsize=1)(partial(_readout, target))
        self._check_readout()

    def statistics(self, texts: Sequence[Text]) -> Statistics:
        answers = torch.cat([text.tokens[text.supervised] for text in texts])
        squares, rows = torch.zeros(()), 0
        for text in texts[:: -(-len(texts) // _TEXTS_FOR_SIZES)]:
            features = torch.cat(text.features(self._target, self.taps), dim=1)[text.supervised[1:]].double()
            squares, rows = squares + features.square().sum(0), rows + len(features)
        sizes = self._split((squares / rows).sqrt().to(self._target.device, self._dtype))
        return Statistics(answers.bincount(minlength=self._target.vocab_size), *sizes)

    def batch(self, texts: Sequence[Text] | HostBatch) -> TrainingBatch:
        """On the target's device. The masks that `teach` and `distil` get are on the host."""
        host = texts if isinstance(texts, HostBatch) else self.collate(texts)
        device, supervised = self._target.device, host.supervised
        tokens, features, final = self._on_device(host)
        labels = select(tokens, supervised)
        taught: dict[int, tuple[Tensor, Tensor | None]] = {}  # made once, whatever the number of depths

        def teach(predicted: Tensor, vocabulary: DraftVocabulary | None) -> tuple[Tensor, Tensor | None]:
            if id(vocabulary) not in taught:
                with torch.autocast(device.type, enabled=False):  # bf16 would round a logit of 20 by up to 0.06
                    taught[id(vocabulary)] = self._teach(final, vocabulary)
            (wanted, coverage), chosen = taught[id(vocabulary)], predicted[supervised]
            if chosen.all():
                return wanted, coverage
            return select(wanted, chosen), None if coverage is None else select(coverage, chosen)

        def distil(logits: Tensor, predicted: Tensor, depth: int, vocabulary: DraftVocabulary | None) -> Tensor:
            (wanted, coverage), chosen = teach(predicted, vocabulary), predicted[supervised]
            if logits.shape != wanted.shape:
                raise SpecloopError(f"distil needs logits of shape {list(wanted.shape)}, got {list(logits.shape)}")
            losses, agrees = self._losses(logits, wanted, coverage)
            kept = self._reduced(vocabulary).kept
            right = agrees if kept is None else agrees & kept[select(labels, chosen)]
            self._right[depth] += right.sum()
            self._drafts[depth] += len(right)
            return losses.sum()

        return TrainingBatch(tokens, features, upload_mask(supervised, device), distil, lambda *which: teach(*which)[0])

    def _on_device(self, host: HostBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Its tokens, features and final states."""
        device = self._target.device
        tokens = upload(host.tokens, device)
        if host.features is None or host.final is None:
            return tokens, *self._recompute(tokens, host)
        # The GPU then has a whole pass left to do. Further ahead of it, the host would only pile up pinned batches.
        if self._uploaded is not None:
            self._uploaded.synchronize()
        features, final = upload(host.features, device), upload(host.final, device)
        if device.type == "cuda":
            self._uploaded = torch.cuda.current_stream(device).record_event()
        return tokens, features.to(self._dtype), final

    def _recompute(self, tokens: Tensor, host: HostBatch) -> tuple[Tensor, Tensor]:
        """The features and final states, rounded as stored ones are. They never leave the device."""
        width = sum(map(self._target.feature_size, self.taps[:-1]))
        features, finals = tokens.new_zeros((*tokens.shape, width), dtype=self._dtype), []
        for row, length in enumerate(host.lengths):
            states = self._target.read(tokens[row, : length - 1], self.taps).features
            assert states is not None
            tapped, final = self._split(states[0].to(storage_dtype(self._target)))
            features[row, : length - 1] = tapped
            finals.append(select(final, host.supervised[row, 1:length]))
        return features, torch.cat(finals)

    def _losses(self, logits: Tensor, wanted: Tensor, coverage: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether its likeliest token is the target's."""
        if (function := self._training.loss_function) is None:
            result = distillation_loss(
                logits, wanted, kind=str(self._training.loss), coverage=coverage, backend=self._backend
            )
            return result.loss, result.agrees
        with blamed_on("train.loss"), torch.autocast(logits.device.type, enabled=False):
            losses = function(logits.to(self._dtype), wanted.to(self._dtype, copy=True))
        if not isinstance(losses, Tensor) or losses.shape != logits.shape[:1]:
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise SpecloopError(
                f"train.loss must return one loss for each row, a tensor of [{len(logits)}]; got {found}"
            )
        return losses, logits.argmax(1) == wanted.argmax(1)

    def take_counts(self) -> dict[int, list[int]]:
        """The right drafts and all drafts, by depth, since the last call."""
        counts = {depth: [int(self._right[depth]), drafts] for depth, drafts in sorted(self._drafts.items())}
        self._right.clear()
        self._drafts.clear()
        return counts

    def _split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        size = self._target.feature_size(self.taps[-1])
        return states[..., :-size], states[..., -size:]

    @torch.no_grad()
    def _teach(self, final: Tensor, vocabulary: DraftVocabulary | None) -> tuple[Tensor, Tensor | None]:
        """Logits over the draft vocabulary, and the target's mass inside it if the loss is about acceptance."""
        temperature = self._training.temperature
        logits = self._logits(final, self._reduced(vocabulary))
        logits = logits if temperature == 1 else logits / temperature
        if vocabulary is None or self._training.loss == "soft_ce" or self._training.loss_function:
            return logits, None
        whole = (self._logits(rows, self._whole).to(self._dtype) for rows in final.split(_COVERAGE_ROWS))
        total = torch.cat([(rows / temperature).logsumexp(1) for rows in whole])
        return logits, (logits.to(self._dtype).logsumexp(1) - total).exp().clamp(max=1)

    def _logits(self, final: Tensor, readout: _Readout) -> Tensor:
        config = self._target.held_model.config.get_text_config()
        final = final.to(readout.weight.dtype)
        logits = readout.matmul(final) if readout.matmul else linear(final, readout.weight, readout.bias)
        if (scale := (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)) != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return logits if cap is None else (logits / cap).tanh() * cap

    @torch.inference_mode()
    def _check_readout(self) -> None:
        logits, final = self._target.read(torch.arange(3) % self._target.vocab_size, self.taps[-1:])
        assert final is not None
        found, expected = self._logits(final[0, -1], self._whole).double(), logits[0, 0].double()
        if found.shape != expected.shape or (found - expected).norm() > 0.02 * expected.norm():
            raise SpecloopError(
                f"cannot train for {self._target.name}: its logits are not its lm_head of its last hidden state"
            )
