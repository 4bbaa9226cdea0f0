"""What to train on, and how."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from specloop.core.user_code import load_function
from specloop.data.prompt import check_chat_options
from specloop.drafters.distillation import Loss
from specloop.errors import SpecloopError, require_choice, require_int, require_number
from specloop.training.optimizers import LinearSchedule, Muon


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The prompts to train on, and how the target answers them.

    path, limit, column, chat, seed  a prompt file, read as for evaluation. Default: the bundled training prompts.
    prompts         in place of a file: strings, chats, lists of token ids, or rows like those of a file.
    system, template_kwargs  apply to every chat whose row does not set them.
    bad_rows        "refuse" an empty or unreadable row, or "skip" and count it.
    row_settings    False treats the file's columns, such as `temperature`, as data and not as settings.
    answers         "target" has the target answer each prompt. "given" uses the conversations' assistant messages.
    temperature, max_new_tokens  how the target answers.
    max_length      the most tokens in a text. A longer text is truncated, or skipped if no answer token remains.
    held_out        the most prompts kept for validation. It is never more than a fifth of them.
    batch_size      requests in flight while the target answers.
    features        "disk" stores the target's hidden states, and "recompute" computes them at each use. "auto" stores
                    them if they fit.
    """

    path: str | os.PathLike[str] | None = None
    limit: int | None = None
    column: str | None = None
    chat: bool | None = None
    seed: int = 0
    prompts: Sequence[Any] | None = None
    answers: str = "target"
    temperature: float = 0.0
    max_new_tokens: int = 128
    max_length: int = 2048
    held_out: int = 64
    batch_size: int = 64
    features: str = "auto"
    system: str | None = None
    template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    bad_rows: str = "refuse"
    row_settings: bool | None = None

    def __post_init__(self) -> None:
        for key, least in dict(max_new_tokens=3, max_length=4, held_out=1, batch_size=1, seed=0).items():
            require_int(f"train.data.{key}", getattr(self, key), least)
        if self.limit is not None:
            require_int("train.data.limit", self.limit, 2)
        require_number("train.data.temperature", self.temperature, 0, math.inf, "0 (greedy) or positive")
        require_choice("train.data.answers", self.answers, ["target", "given"])
        require_choice("train.data.features", self.features, ["auto", "disk", "recompute"])
        require_choice("train.data.bad_rows", self.bad_rows, ["refuse", "skip"])
        if self.row_settings is False and self.prompts is not None:
            raise SpecloopError("train.data.row_settings is for a file; leave those fields out of `prompts`")
        check_chat_options("train.data.", self.system, self.template_kwargs)


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of a training run: its length, batch size, loss and optimiser.

    batch_size    texts per forward pass. An optimiser step takes `accumulation` passes.
    loss          "soft_ce", "lk_log", "lk_hybrid", DSpark's "ce_l1", a function, or a function's "file.py:name".
                  A function takes draft and target logits, both [R, V], and returns losses [R].
    temperature   applied to the target's distribution in the loss.
    max_steps     the most optimiser steps. If it ends training early, the schedule spans those steps.
    precision     "bf16" (mixed), "full", or "auto", which is bf16 where the device supports it.
    clip          the largest gradient norm. 0 turns clipping off.
    validations   validations per epoch. With 0, the last weights are kept.
    optimizer     a function from the parameters to a torch optimiser.
    schedule      a function from (step, steps) to a factor on the learning rate.
    """

    epochs: int = 3
    batch_size: int = 8
    accumulation: int = 1
    loss: str | Loss = "soft_ce"
    temperature: float = 1.0
    precision: str = "auto"
    clip: float = 1.0
    validations: int = 1
    seed: int = 0
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = Muon
    schedule: Callable[[int, int], float] = field(default_factory=LinearSchedule)
    max_steps: int | None = None

    def __post_init__(self) -> None:
        for key, least in dict(epochs=1, batch_size=1, accumulation=1, validations=0, seed=0).items():
            require_int(f"train.{key}", getattr(self, key), least)
        require_number("train.temperature", self.temperature, 1e-3, math.inf, "positive")
        require_number("train.clip", self.clip, 0, math.inf, "0 (off) or positive")
        if self.max_steps is not None:
            require_int("train.max_steps", self.max_steps, 1)
        if self.loss_function is None:
            require_choice("train.loss", self.loss, ["soft_ce", "lk_log", "lk_hybrid", "ce_l1", "file.py:name"])
        require_choice("train.precision", self.precision, ["auto", "bf16", "full"])

    @cached_property
    def loss_function(self) -> Loss | None:
        """The loss as a Python function, or None if the loss is a kernel."""
        if self.loss == "ce_l1":
            return _ce_l1
        return load_function("train.loss", self.loss) if callable(self.loss) or ":" in str(self.loss) else None


def _ce_l1(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """DSpark's weights. Its cross-entropy is against the true token, which here is the target's likeliest."""
    entropy = nn.functional.cross_entropy(draft_logits, target_logits.argmax(1), reduction="none")
    return 0.1 * entropy + 0.9 * (draft_logits.softmax(1) - target_logits.softmax(1)).abs().sum(1)
