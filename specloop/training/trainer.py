"""The training loop. A step depends on the seed and its own number alone, however it is resumed or shared out."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.ranks import Ranks
from specloop.core.seeding import seeded
from specloop.core.user_code import blamed_on
from specloop.drafters import TrainableDrafter
from specloop.drafters.batch import TrainingBatch
from specloop.errors import SpecloopError
from specloop.progress import doing
from specloop.rollouts.text import Text
from specloop.storage import digest
from specloop.training.cpu_tuning import attending_by_matmuls, reusing_memory
from specloop.training.default_rate import new_optimizer
from specloop.training.loader import HostBatch, Loader
from specloop.training.optimizers import has_fast_bf16
from specloop.training.saver import Saver
from specloop.training.settings import Training
from specloop.training.state import TrainingState
from specloop.training.teacher import Teacher
from specloop.training.validation import Validator

ACCEPTANCE = "held_out_acceptance_length"
_STEPS_PER_LOG = 10
_SECONDS_PER_SAVE = 60
_STEPS_SORTED_TOGETHER = 8


class _Outcome(NamedTuple):
    """One step's results, on the device. `loss` is this rank's part."""

    step: int
    loss: Tensor
    gradient_norm: Tensor


class Trainer:
    def __init__(
        self,
        drafter: TrainableDrafter,
        teacher: Teacher,
        validator: Validator | None,
        texts: Sequence[Text],
        training: Training,
        ranks: Ranks,
        on_entry: Callable[[dict[str, float]], None],
    ) -> None:
        self._drafter, self._teacher, self._validator = drafter, teacher, validator
        self._training, self._ranks, self._on_entry = training, ranks, on_entry
        self._parameters = trainable_parameters(drafter)
        self._device = self._parameters[0].device
        self._mixed = is_mixed(training, self._parameters[0])
        with blamed_on("train.optimizer"):
            self._optimizer = new_optimizer(training.optimizer, self._parameters, drafter)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._plan = [step for epoch in range(training.epochs) for step in plan_epoch(texts, training, epoch)]
        self._plan = self._plan[: training.max_steps]

    def run(self, path: Path, recipe: dict[str, str], *, fresh: bool) -> tuple[TrainingState, int, str]:
        """Train, or go on from the state at `path`. The drafter keeps its best weights, or its first on failure.

        Returns the last state, the step that it resumed at, and the precision.
        """
        recipe = self._recipe() | recipe
        self._ranks.require_same(recipe)
        self._align()
        state = self._ranks.own(TrainingState.resume, path, recipe)
        first = self._weights()
        self._ranks.require_same({"the saved step": state.step})
        resumed_at = state.step
        try:
            if state.step:
                self._restore(state.weights)
                self._optimizer.load_state_dict(state.optimizer)
                state.weights, state.optimizer = {}, {}
                self._ranks.say(f"Training: resuming at step {state.step} of {len(self._plan)}")
            elif self._validator is not None and not fresh:  # training may only make a loaded head worse
                state.best = {"step": 0, ACCEPTANCE: self._validator.acceptance_length()}
                state.best_weights = first
                state.history.append(state.best)
                self._on_entry(state.best)
            passes = (texts for step in range(state.step, len(self._plan)) for texts in self._passes(step))
            with (
                reusing_memory(self._device),
                Saver(path, self._device) as saver,
                Loader(self._teacher.collate, passes) as batches,
            ):
                self._train(state, batches, saver)
        except BaseException:
            self._restore(first)
            raise
        self._restore(state.best_weights)
        return state, resumed_at, "bf16" if self._mixed else "full"

    def _train(self, state: TrainingState, batches: Iterator[HostBatch], saver: Saver) -> None:
        steps = len(self._plan)
        checks = max(self._training.epochs * self._training.validations, 1)  # the last step is always a candidate
        candidates = {math.ceil(steps * count / checks) for count in range(1, checks + 1)}
        now = partial(self._ranks.first, time.perf_counter)  # one clock, so that all ranks save at the same step
        outcomes, saved = [], now()
        for step in range(state.step, steps):
            doing("Training", f"step {step + 1} of {steps}")
            outcomes.append(self._step(step, batches))
            state.step = step + 1
            if state.step % _STEPS_PER_LOG and state.step not in candidates:
                continue
            self._require_finite(outcomes)
            self._ranks.first(saver.check)
            entry = self._entry(state.step, [outcome.loss for outcome in outcomes])
            outcomes = []
            if state.step in candidates:
                doing("Training", f"validating step {state.step} of {steps}")
                self._keep_if_best(state, entry)
            state.history.append(entry)
            self._on_entry(entry)
            if (seconds := now() - saved) > _SECONDS_PER_SAVE or state.step in candidates:
                state.seconds += seconds
                saved += seconds
                self._ranks.first(self._save, state, saver)
                self._ranks.say(_describe(entry, steps, state.seconds))
        self._ranks.first(saver.wait)

    def _keep_if_best(self, state: TrainingState, entry: dict[str, float]) -> None:
        """A tie keeps the later weights, which have learned from more."""
        self._align()
        if self._validator is not None:
            entry[ACCEPTANCE] = self._validator.acceptance_length()
            if entry[ACCEPTANCE] < state.best.get(ACCEPTANCE, 0):
                return
        state.best, state.best_weights = entry, self._weights()

    def _save(self, state: TrainingState, saver: Saver) -> None:
        saver.save(state, live_weights(self._drafter), self._optimizer.state_dict())

    def _align(self) -> None:
        """Unseeded layers start apart, and running statistics drift apart. The weights that count are rank 0's."""
        self._ranks.copy_from_first([*self._parameters, *self._drafter.buffers()], self._device)

    def _restore(self, weights: dict[str, Tensor]) -> None:
        present = self._drafter.state_dict()
        for name in weights.keys() - present.keys():  # a buffer that an export folded away
            owner, _, buffer = name.rpartition(".")
            self._drafter.get_submodule(owner).register_buffer(buffer, weights[name].to(self._device, copy=True))
        self._drafter.load_state_dict(weights, strict=False)
        self._drafter.zero_grad()
        self._drafter.eval()

    def _step(self, step: int, batches: Iterator[HostBatch]) -> _Outcome:
        training = self._training
        self._drafter.train()
        loss = self._ranks.own(self._backward, step, batches)
        self._ranks.sum_gradients(self._parameters)
        outcome = _Outcome(step, loss, torch.nn.utils.clip_grad_norm_(self._parameters, training.clip or math.inf))
        if self._device.type == "cpu":  # on a GPU this would wait, so it is left until the next entry of the history
            self._require_finite([outcome])
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * training.schedule(step, len(self._plan))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._drafter.eval()
        return outcome

    def _require_finite(self, outcomes: Sequence[_Outcome]) -> None:
        norms = torch.stack([outcome.gradient_norm.to(self._device) for outcome in outcomes]).tolist()
        for (step, loss, _), norm in zip(outcomes, norms, strict=True):
            if not math.isfinite(norm):
                raise SpecloopError(
                    f"the gradient is not finite at step {step + 1}, with loss {sum(self._ranks.each(loss.item)):.3g}; "
                    "lower train.optimizer.lr, or set train.precision=full"
                )

    def _passes(self, step: int) -> list[Sequence[Text]]:
        """The texts of each of this rank's passes in the step."""
        texts, size = self._plan[step], self._training.batch_size
        own = texts[self._ranks.share(texts)]
        return [own[first : first + size] for first in range(0, len(own), size)]

    def _backward(self, step: int, batches: Iterator[HostBatch]) -> Tensor:
        """This rank's part of the step's loss, which is a mean over the answer tokens of all ranks."""
        texts = self._plan[step]
        tokens = sum(int(text.supervised.sum()) for text in texts)
        skipped = texts[: self._ranks.share(texts).start]
        total = torch.zeros((), device=self._device)
        with step_seeded(self._training.seed, step, skipped, self._device):
            for _ in self._passes(step):
                batch = self._teacher.batch(next(batches))
                total += backward_pass(self._drafter, batch, tokens, self._device, mixed=self._mixed)
                del batch  # before the next one is made
        return total

    def _entry(self, step: int, losses: list[Tensor]) -> dict[str, float]:
        right, drafts = Counter[int](), Counter[int]()
        for own_right, own_drafts in self._ranks.each(self._teacher.distiller.take_counts):
            right.update(own_right)
            drafts.update(own_drafts)
        return {
            "step": step,
            "loss": sum(self._ranks.each(torch.stack(losses).mean().item)),
            "learning_rate": self._optimizer.param_groups[0]["lr"],
            **{f"accuracy_depth_{depth}": right[depth] / count for depth, count in sorted(drafts.items()) if count},
        }

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in live_weights(self._drafter).items()}

    def _recipe(self) -> dict[str, str]:
        training, steps = self._training, len(self._plan)
        groups = [
            {key: value for key, value in group.items() if key != "params"} for group in self._optimizer.param_groups
        ]
        keys = [field.name for field in fields(training) if field.name not in ("batch_size", "accumulation")]
        return {
            **{f"train.{key}": repr(getattr(training, key)) for key in keys},
            "train.batch_size × accumulation": repr(training.batch_size * training.accumulation),
            "train.optimizer": digest(type(self._optimizer).__name__, groups),
            "train.schedule": digest([round(training.schedule(step, steps), 9) for step in range(steps)]),
            "drafter": drafter_key(self._drafter),
            "the drafter's target_kv_layers": repr(list(self._drafter.target_kv_layers)),
        }


def drafter_key(drafter: TrainableDrafter) -> str:
    """The recipe's entry for the drafter's shape and settings."""
    sizes = {name: list(weight.shape) for name, weight in drafter.named_parameters()}
    return digest(drafter.name, drafter.taps, drafter.extra_repr(), sizes)


def trainable_parameters(drafter: TrainableDrafter) -> list[torch.nn.Parameter]:
    parameters = [weight for weight in drafter.parameters() if weight.requires_grad]
    if not parameters:
        raise SpecloopError(f"drafter {drafter.name} has no parameters to train; create its layers in `attach`")
    return parameters


def live_weights(drafter: TrainableDrafter) -> dict[str, Tensor]:
    """The trained parameters and the buffers, not copies. Frozen parameters are the target's or the checkpoint's."""
    state = drafter.state_dict(keep_vars=True)
    frozen = {id(weight) for weight in drafter.parameters() if not weight.requires_grad}
    return {name: value.detach() for name, value in state.items() if id(value) not in frozen}


def is_mixed(training: Training, weight: Tensor) -> bool:
    """Whether a drafter with weights like this one trains in mixed bf16."""
    if training.precision == "auto":
        return weight.dtype == torch.float32 and has_fast_bf16(weight.device)
    return training.precision == "bf16"


def backward_pass(
    drafter: TrainableDrafter, batch: TrainingBatch, tokens: int, device: torch.device, *, mixed: bool
) -> Tensor:
    """Add the gradients of the batch's loss, divided by the step's answer `tokens`. Returns that loss."""
    with blamed_on(f"the loss of drafter {drafter.name}"):
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=mixed),
            attending_by_matmuls(batch.tokens, mixed=mixed),
        ):
            loss = drafter.loss(batch) / tokens
        loss.backward()
    return loss.detach()


def _describe(entry: dict[str, float], steps: int, seconds: float) -> str:
    line = f"Training: step {entry['step']} of {steps}, {seconds:.0f} s, loss {entry['loss']:.3f}"
    if accuracy := " ".join(f"{share:.0%}" for key, share in entry.items() if key.startswith("accuracy")):
        line += f", accuracy by depth {accuracy}"
    if ACCEPTANCE in entry:
        line += f", held-out acceptance length {entry[ACCEPTANCE]:.3f}"
    return line


def plan_epoch(texts: Sequence[Text], training: Training, epoch: int) -> list[list[Text]]:
    """The texts of each optimiser step: shuffled, but with similar lengths together, so that little is padding."""
    rng = random.Random(f"{training.seed} epoch {epoch}")
    size = training.batch_size * training.accumulation
    order, steps = rng.sample(list(texts), len(texts)), []
    for first in range(0, len(order), size * _STEPS_SORTED_TOGETHER):
        pool = sorted(order[first : first + size * _STEPS_SORTED_TOGETHER], key=len)
        steps += [pool[start : start + size] for start in range(0, len(pool), size)]
    return rng.sample(steps, len(steps))


@contextmanager
def step_seeded(seed: int, step: int, skipped: Sequence[Text], device: torch.device) -> Iterator[None]:
    """For a rank whose texts follow the `skipped` ones in the step.

    The host's generator passes over a number for each of their `rows(1)`. So a loss that draws one for each such row,
    as DFlash does for its anchors, gets the same on any number of ranks. A GPU's generator is the rank's own.
    """
    stream = random.Random(f"{seed} step {step}").getrandbits(63)
    with seeded(stream + len(skipped), device):
        torch.default_generator.manual_seed(stream)
        torch.rand(sum(int(text.supervised[2:].sum()) for text in skipped))
        yield
