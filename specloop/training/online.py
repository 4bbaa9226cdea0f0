"""Online training: a drafter learns from the requests that it serves, with no second pass of the target."""

import logging
import math
import os
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from specloop.core.seeding import seeded
from specloop.core.user_code import blamed_on
from specloop.drafters import Drafter, TrainableDrafter
from specloop.drafters.merged import Merged
from specloop.drafters.overwriting import earlier_export_kept
from specloop.drafters.provenance import tokens_hash
from specloop.engine.learner import Learner, Progress, Served
from specloop.errors import SpecloopError, require_flag, require_instance, require_int, require_number
from specloop.findings import Finding
from specloop.target import Target
from specloop.training.buffer import ServedText, TextBuffer
from specloop.training.cpu_tuning import reusing_memory
from specloop.training.settings import Training
from specloop.training.student import Student

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 100_000  # prompt hashes and entries of the history, since a server may run for months
_COUNT_DECAY = 0.99  # at each update, so that the vocabulary follows the recent traffic
_LEAST_ANSWER = 2  # tokens; the first comes from prefill, and is never drafted

_UNDONE = Finding(
    "undone_update",
    "An online update was not finite. It was undone, and the buffer was emptied. If that recurs, lower "
    "train.updates.lr_factor, or set train.precision=full.",
)
_TOO_LONG = Finding(
    "unlearned_requests",
    "Online training skipped the requests whose prompt fills train.updates.max_length; raise that to learn from them.",
)


class OnlineTraining(Learner):
    """Trains an engine's drafter on the requests that it serves. Pass it to the engine as `learner`.

    Updates run between steps, and are timed as the phase "train".

    interval       finished requests between two updates.
    reuse          an update learns this many texts for each new one: the new ones, and others drawn from the buffer.
    batch_size     texts in one optimiser step.
    lr_factor      the constant learning rate, as a share of `training.optimizer`'s.
    buffer_tokens  the most tokens, of the latest texts, whose features are kept.
    max_length     of a text in the buffer. A longer one is cut.
    adapt_vocabulary  whether a head's reduced vocabulary follows the tokens that are served.
    training       gives the loss, temperature, precision, clip, seed and optimiser.
    skip_failed_updates  whether an update's error is only logged. Otherwise it is raised, and cancels every request.

    `history` has an entry for each update: the `requests` served before it, its `steps`, and its `loss`, which is None
    if the update was undone.
    """

    def __init__(
        self,
        *,
        interval: int = 4,
        reuse: int = 2,
        batch_size: int = 4,
        lr_factor: float = 0.1,
        buffer_tokens: int = 32768,
        max_length: int = 2048,
        adapt_vocabulary: bool = True,
        training: Training | None = None,
        skip_failed_updates: bool = False,
    ) -> None:
        for key, value in dict(interval=interval, reuse=reuse, batch_size=batch_size).items():
            require_int(f"train.updates.{key}", value, 1)
        require_int("train.updates.buffer_tokens", buffer_tokens, 4)
        require_int("train.updates.max_length", max_length, 4)
        require_number("train.updates.lr_factor", lr_factor, 0, math.inf, "0 or more")
        require_flag("train.updates.adapt_vocabulary", adapt_vocabulary)
        require_flag("skip_failed_updates", skip_failed_updates)
        self._training = Training() if training is None else training
        require_instance("training", self._training, Training, "use specloop.Training(...)")
        self._interval, self._reuse, self._batch_size, self._lr_factor = interval, reuse, batch_size, lr_factor
        self._buffer_tokens, self._max_length = buffer_tokens, min(max_length, buffer_tokens)
        self._adapts_vocabulary, self._skips_failed_updates = adapt_vocabulary, skip_failed_updates
        self._drafter: Drafter | None = None
        self._target: Target
        self._students: list[Student] = []
        self._random = random.Random(f"{self._training.seed} online")
        self._new = 0  # the latest texts, which no update has seen
        self._prompts: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self.history: deque[dict[str, float | None]] = deque(maxlen=_MOST_REMEMBERED)
        self.findings: list[Finding] = []

    def attach(self, target: Target, drafter: Drafter | None, backend: str) -> None:
        if self._drafter is not None:
            if drafter is not self._drafter or target is not self._target:
                raise SpecloopError(f"this OnlineTraining trains {self._drafter.name}; make one for each drafter")
            return
        trainable = _require_trainable(drafter)
        assert drafter is not None
        self._students = [Student(part, target, self._training, self._lr_factor, backend) for part in trainable]
        self.began_fresh = any(student.was_fresh for student in self._students)
        self._target, self._drafter, self._draftable = target, drafter, drafter.draftable_tokens
        self.taps = (target.layer_count,)  # from which the target's logits follow
        kv_layers = {layer for part in trainable for layer in part.target_kv_layers}
        self.buffer = TextBuffer(target, (*drafter.taps, *self.taps), sorted(kv_layers), self._buffer_tokens)
        self._weights_version = target.weights_version
        self._counts = torch.zeros(target.vocab_size, device="cpu")

    def add(self, served: Served) -> None:
        if self._is_outdated:
            self.buffer.clear()
            self._new, self._weights_version = 0, self._target.weights_version
        output = served.output
        drafted = output.token_ids[1:]
        draftable = sum(self._draftable is None or token in self._draftable for token in drafted)
        requests, updates, tokens, draftable_tokens = self.progress
        self.progress = Progress(requests + 1, updates, tokens + len(drafted), draftable_tokens + draftable)
        if len(output.token_ids) < _LEAST_ANSWER:
            return
        if len(output.prompt_ids) + _LEAST_ANSWER > self._max_length:
            self._note(_TOO_LONG)
            return
        self.buffer.add(served, min(len(output.prompt_ids) + len(output.token_ids), self._max_length))
        self._prompts.append(tokens_hash(output.prompt_ids))
        self._new += 1

    @property
    def is_due(self) -> bool:
        return self._new >= self._interval and not self._is_outdated

    @property
    def _is_outdated(self) -> bool:
        """Whether the target has been refreshed since it computed the buffer's features."""
        return self._weights_version != self._target.weights_version

    @property
    def trained_prompts(self) -> frozenset[str]:
        return frozenset(self._prompts)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def update(self) -> None:
        assert self._drafter is not None
        new = list(self.buffer.texts)[-self._new :]
        self._new = 0  # first, so that an update that raises is not tried again at every step
        batches, counts, device = self._batches(new), self._count_tokens(new), self._target.device
        with seeded(self._random.getrandbits(63), device), reusing_memory(device):
            losses = [self._teach(student, batches, counts) for student in self._students]
        finite = [loss for loss in losses if loss is not None]
        loss = sum(finite) if len(finite) == len(losses) else None
        if loss is None:
            self.buffer.clear()  # one of its texts may be the cause
        self._draftable = self._drafter.draftable_tokens
        self.progress = self.progress._replace(updates=self.progress.updates + 1)
        self.history.append({"requests": self.progress.requests, "steps": len(batches), "loss": loss})

    @contextmanager
    def original_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for student in self._students:
                stack.enter_context(student.as_at_first())
            yield

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Export the adapted drafter. An earlier export in the folder is renamed, not overwritten."""
        if self._drafter is None:
            raise SpecloopError("this OnlineTraining has no drafter yet; give it to an Engine as `learner`")
        for drafter, path in _exports(self._drafter, folder):
            with blamed_on(f"drafter {drafter.name}"), earlier_export_kept(path):
                drafter.record_training(self._target, self._prompts)
                drafter.save(path)

    def _teach(self, student: Student, batches: list[list[ServedText]], counts: Tensor | None) -> float | None:
        """The mean loss, or None if the update was undone."""
        try:
            loss = student.learn(self.buffer, batches, counts)
        except Exception:
            if not self._skips_failed_updates:
                raise
            log.exception("An online update failed. It was undone, and the buffer was emptied")
            return None
        if loss is None:
            self._note(_UNDONE)
        return loss

    def _batches(self, new: list[ServedText]) -> list[list[ServedText]]:
        """Texts of similar lengths go together, so that little is padding."""
        held, wanted = list(self.buffer.texts), self._reuse * len(new)
        texts = list(new)
        while len(texts) < wanted:
            texts += self._random.sample(held, min(len(held), wanted - len(texts)))
        if len(held) >= wanted:  # otherwise sorting would fill a batch with copies of one text
            texts.sort(key=len)
        batches = [texts[first : first + self._batch_size] for first in range(0, len(texts), self._batch_size)]
        self._random.shuffle(batches)
        return batches

    def _count_tokens(self, new: list[ServedText]) -> Tensor | None:
        """Prompts count too: later answers use the words of earlier prompts."""
        if not self._adapts_vocabulary:
            return None
        served = torch.cat([text.tokens for text in new]).bincount(minlength=len(self._counts))
        self._counts = _COUNT_DECAY * self._counts + served
        return self._counts

    def _note(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)


def check_online_export(drafter: Drafter | None, folder: str | os.PathLike[str]) -> None:
    """Refuse now a drafter that cannot learn online, or that `OnlineTraining.save` could not write to `folder`."""
    for part, path in _exports(drafter, folder):
        part.check_export(path)


def _exports(drafter: Drafter | None, folder: str | os.PathLike[str]) -> list[tuple[TrainableDrafter, Path]]:
    """Several trainable parts of a `Merged` get the subfolders 0, 1 and so on."""
    parts, path = _require_trainable(drafter), Path(folder).expanduser()
    if len(parts) == 1:
        return [(parts[0], path)]
    return [(part, path / str(index)) for index, part in enumerate(parts)]


def _require_trainable(drafter: Drafter | None) -> list[TrainableDrafter]:
    if parts := list(_trainable_parts(drafter)):
        return parts
    raise SpecloopError(
        f"drafter {'none' if drafter is None else drafter.name} cannot be trained online: use one with weights, "
        "such as eagle3 or a TrainableDrafter, alone or merged"
    )


def _trainable_parts(drafter: Drafter | None) -> Iterator[TrainableDrafter]:
    if isinstance(drafter, TrainableDrafter):
        yield drafter
    elif isinstance(drafter, Merged):
        for part in drafter.parts:
            yield from _trainable_parts(part)
