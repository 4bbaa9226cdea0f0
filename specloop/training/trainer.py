"""The training loop. Each step depends on the seed and its own number alone, so a resumed run repeats exactly."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor

from specloop.core.seeding import seeded
from specloop.core.user_code import blamed_on
from specloop.drafters import TrainableDrafter
from specloop.errors import SpecloopError
from specloop.training.corpus import Text
from specloop.training.optimizers import has_fast_bf16
from specloop.training.progress import Progress
from specloop.training.settings import Training
from specloop.training.store import digest
from specloop.training.teacher import Teacher

ACCEPTANCE = "held_out_acceptance_length"
_STEPS_PER_LOG = 10
_SECONDS_PER_SAVE = 60
_STEPS_SORTED_TOGETHER = 8


class Trainer:
    def __init__(
        self,
        drafter: TrainableDrafter,
        teacher: Teacher,
        texts: Sequence[Text],
        training: Training,
        validate: Callable[[], float],
        say: Callable[[str], None],
    ) -> None:
        self._drafter, self._teacher, self._training = drafter, teacher, training
        self._validate, self._say = validate, say
        self.resumed_at = 0
        self._parameters = [weight for weight in drafter.parameters() if weight.requires_grad]
        if not self._parameters:
            raise SpecloopError(f"drafter {drafter.name} has no parameters to train; create its layers in `attach`")
        self._device = self._parameters[0].device
        fast = self._parameters[0].dtype == torch.float32 and has_fast_bf16(self._device)
        self.mixed = fast if training.precision == "auto" else training.precision == "bf16"
        with blamed_on("train.optimizer"):
            self._optimizer = training.optimizer(self._parameters)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._plan = [step for epoch in range(training.epochs) for step in plan_epoch(texts, training, epoch)]

    def run(self, path: Path, recipe: dict[str, str], *, fresh: bool) -> Progress:
        """Train, or go on from the state at `path`. The drafter keeps its best weights, or its first on failure."""
        progress, first = Progress.resume(path, {**recipe, **self._recipe()}), self._weights()
        self.resumed_at = progress.step
        try:
            if progress.step:
                self._restore(progress.weights)
                self._optimizer.load_state_dict(progress.optimizer)
                self._say(f"Training: resuming at step {progress.step} of {len(self._plan)}")
            elif not fresh:  # training may only make a loaded head worse
                progress.best, progress.best_weights = {"step": 0, ACCEPTANCE: self._validate()}, first
                progress.history.append(progress.best)
            self._train(progress, path)
        except BaseException:
            self._restore(first)
            raise
        self._restore(progress.best_weights)
        return progress

    def _train(self, progress: Progress, path: Path) -> None:
        steps = len(self._plan)
        checks = self._training.epochs * self._training.validations
        validated = {math.ceil(steps * count / checks) for count in range(1, checks + 1)}
        losses, saved = [], time.perf_counter()
        for step in range(progress.step, steps):
            with seeded(random.Random(f"{self._training.seed} step {step}").getrandbits(63), self._device):
                losses.append(self._step(step))
            progress.step = step + 1
            if progress.step % _STEPS_PER_LOG and progress.step not in validated:
                continue
            entry, losses = self._entry(progress.step, losses), []
            if progress.step in validated:
                entry[ACCEPTANCE] = self._validate()
                if entry[ACCEPTANCE] > progress.best.get(ACCEPTANCE, 0):
                    progress.best, progress.best_weights = entry, self._weights()
            progress.history.append(entry)
            if progress.step in validated or time.perf_counter() - saved > _SECONDS_PER_SAVE:
                progress.weights, progress.optimizer = self._weights(), self._optimizer.state_dict()
                progress.seconds, saved = progress.seconds + time.perf_counter() - saved, time.perf_counter()
                progress.save(path)
                self._say(_describe(entry, steps, progress.seconds))

    def _restore(self, weights: dict[str, Tensor]) -> None:
        present = self._drafter.state_dict()
        for name in weights.keys() - present.keys():  # a buffer that an export folded away
            owner, _, buffer = name.rpartition(".")
            self._drafter.get_submodule(owner).register_buffer(buffer, weights[name].to(self._device, copy=True))
        self._drafter.load_state_dict(weights, strict=False)
        self._drafter.zero_grad()
        self._drafter.eval()

    def _step(self, step: int) -> Tensor:
        training, texts = self._training, self._plan[step]
        tokens = sum(int(text.supervised.sum()) for text in texts)
        total = torch.zeros((), device=self._device)
        self._drafter.train()
        for first in range(0, len(texts), training.batch_size):
            batch = self._teacher.batch(texts[first : first + training.batch_size])
            with blamed_on(f"the loss of drafter {self._drafter.name}"):
                with torch.autocast(self._device.type, torch.bfloat16, enabled=self.mixed):
                    loss = self._drafter.loss(batch) / tokens
                loss.backward()
            total += loss.detach()
        if not torch.nn.utils.clip_grad_norm_(self._parameters, training.clip or math.inf).isfinite():
            raise SpecloopError(
                f"the gradient is not finite at step {step + 1}, with loss {float(total):.3g}; "
                "lower train.optimizer.lr, or set train.precision=full"
            )
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * training.schedule(step, len(self._plan))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._drafter.eval()
        return total

    def _entry(self, step: int, losses: list[Tensor]) -> dict[str, float]:
        return {
            "step": step,
            "loss": float(torch.stack(losses).mean()),
            "learning_rate": self._optimizer.param_groups[0]["lr"],
            **{f"accuracy_depth_{depth}": share for depth, share in self._teacher.take_accuracy().items()},
        }

    def _weights(self) -> dict[str, Tensor]:
        """Frozen parameters are left out: they are the target's tables, or come from the checkpoint."""
        state = self._drafter.state_dict(keep_vars=True)
        frozen = {id(weight) for weight in self._drafter.parameters() if not weight.requires_grad}
        return {name: value.detach().to("cpu", copy=True) for name, value in state.items() if id(value) not in frozen}

    def _recipe(self) -> dict[str, str]:
        training, steps = self._training, len(self._plan)
        groups = [
            {key: value for key, value in group.items() if key != "params"} for group in self._optimizer.param_groups
        ]
        sizes = {name: list(weight.shape) for name, weight in self._drafter.named_parameters()}
        return {
            **{f"train.{field.name}": repr(getattr(training, field.name)) for field in fields(training)},
            "train.optimizer": digest(type(self._optimizer).__name__, groups),
            "train.schedule": digest([round(training.schedule(step, steps), 9) for step in range(steps)]),
            "drafter": digest(self._drafter.name, self._drafter.taps, self._drafter.extra_repr(), sizes),
        }


def plan_epoch(texts: Sequence[Text], training: Training, epoch: int) -> list[list[Text]]:
    """The texts of each optimiser step: shuffled, but with similar lengths together, so that little is padding."""
    rng, size = random.Random(f"{training.seed} epoch {epoch}"), training.batch_size * training.accumulation
    order, steps = rng.sample(list(texts), len(texts)), []
    for first in range(0, len(order), size * _STEPS_SORTED_TOGETHER):
        pool = sorted(order[first : first + size * _STEPS_SORTED_TOGETHER], key=len)
        steps += [pool[start : start + size] for start in range(0, len(pool), size)]
    return rng.sample(steps, len(steps))


def _describe(entry: dict[str, float], steps: int, seconds: float) -> str:
    accuracy = " ".join(f"{share:.0%}" for key, share in entry.items() if key.startswith("accuracy"))
    return (
        f"Training: step {entry['step']} of {steps}, {seconds:.0f} s, loss {entry['loss']:.3f}"
        + (f", accuracy by depth {accuracy}" if accuracy else "")
        + (f", held-out acceptance length {entry[ACCEPTANCE]:.3f}" if ACCEPTANCE in entry else "")
    )
