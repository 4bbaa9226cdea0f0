"""One call from prompts to a trained, exported drafter."""

import copy
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from specloop.core.user_code import blamed_on
from specloop.data import Prompt
from specloop.drafters import TrainableDrafter
from specloop.engine import Engine
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.evaluation.replay import Recording, replay
from specloop.training.corpus import Text
from specloop.training.rollouts import roll_out, shard_requests, shard_texts
from specloop.training.settings import Training, TrainingData
from specloop.training.sources import count_overlap, gather, read_prompts
from specloop.training.store import Store, digest
from specloop.training.teacher import Teacher
from specloop.training.trainer import ACCEPTANCE, Trainer

_REPLAY_BATCH_SIZE = 64


def train_drafter(
    engine: Engine,
    *,
    folder: str | os.PathLike[str],
    data: TrainingData | None = None,
    training: Training | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train the engine's drafter for its target, and keep the weights that accept most with the engine's tree.

    The drafter is saved to `folder`/drafter and loaded back, so that the engine then decodes with exactly what was
    exported. The same call with the same folder goes on where it stopped. Returns the `training` entry of results.json.
    """
    data = data or TrainingData()
    return train_on(engine, read_prompts(data), Path(folder).expanduser(), data, training or Training(), cache_dir)


def train_on(
    engine: Engine,
    prompts: Sequence[Any],
    folder: Path,
    data: TrainingData,
    training: Training,
    cache_dir: str | os.PathLike[str] | None,
    evaluation_prompts: Sequence[Prompt] = (),
) -> dict[str, Any]:
    drafter, target = engine.drafter, engine.target
    if not isinstance(drafter, TrainableDrafter):
        name = "none" if drafter is None else drafter.name
        raise SpecloopError(f"drafter {name} cannot be trained: use eagle3, mtp, dflash or a TrainableDrafter")
    sources = gather(target, prompts, data)
    if evaluation_prompts and (shared := count_overlap(prompts, evaluation_prompts)):
        sources.notes.append(
            f"{shared} of {len(evaluation_prompts)} evaluation prompts are also training prompts, "
            "so acceptance and speed-up are higher than on unseen text."
        )
    for note in sources.notes:
        _say(f"Warning: {note}")

    teacher, store = Teacher(target, drafter.taps, training, engine.backend), Store(cache_dir, target)
    held_out = shard_requests(sources.held_out, data.batch_size)
    shards = held_out + shard_requests(sources.requests, data.batch_size) + shard_texts(sources.texts, data.batch_size)
    started = time.perf_counter()
    rolled = roll_out(engine, shards, teacher.taps, data, store, _say)
    rollout_seconds = time.perf_counter() - started
    texts = [text for group in rolled[len(held_out) :] for text in group]
    answers = [
        pair for shard, group in zip(held_out, rolled, strict=False) for pair in zip(shard.requests, group, strict=True)
    ]
    validate = _validation(engine, answers)

    recipe = {
        "target": store.target_key,
        "train.data": digest([shard.key for shard in shards]),
        "tree": repr(engine.tree),
    }
    with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(training.seed)
        with blamed_on(f"drafter {drafter.name}"):
            drafter.prepare(teacher.statistics(texts))
        trainer = Trainer(drafter, teacher, texts, training, validate, _say)
        progress = trainer.run(folder / "training_state.pt", recipe)
    with blamed_on(f"drafter {drafter.name}"):
        drafter.save(folder / "drafter")
        drafter.load(folder / "drafter")
    return {
        "texts": len(texts),
        "answer_tokens": sum(int(text.supervised.sum()) for text in texts),
        "held_out_texts": len(answers),
        "steps": progress.step,
        "best_step": progress.best["step"],
        ACCEPTANCE: progress.best[ACCEPTANCE],
        "precision": "bf16" if trainer.mixed else "full",
        "seconds": {"rollouts": rollout_seconds, "training": progress.seconds},
        "history": progress.history,
        "notes": sources.notes,
    }


def _validation(engine: Engine, answers: Sequence[tuple[Request, Text]]) -> Callable[[], float]:
    assert engine.drafter is not None
    if all(text.supervised.sum() < 2 for _, text in answers):
        raise SpecloopError("the target ends every held-out answer at its first token, so there is nothing to draft")
    recordings = []
    for request, text in answers:
        features = text.features(engine.target, engine.drafter.taps) or [torch.zeros(len(text) - 1, 0)]
        recordings.append(Recording(request, text.tokens, torch.cat(features, dim=1)))
    wide = copy.copy(engine)
    wide.batch_size = _REPLAY_BATCH_SIZE

    def acceptance_length() -> float:
        emitted = [count for output in replay(wide, recordings) for count in output.emitted_per_step]
        return sum(emitted) / len(emitted)

    return acceptance_length


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
