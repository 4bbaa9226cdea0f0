"""One call from prompts to a trained, exported drafter."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from specloop.core.dynamic_tree import DynamicTree
from specloop.core.ranks import Ranks
from specloop.core.seeding import seeded
from specloop.core.shapes import Chain, TreeShape
from specloop.core.user_code import blamed_on
from specloop.data import Prompt
from specloop.drafters import TrainableDrafter
from specloop.drafters.merged import Merged
from specloop.drafters.overwriting import earlier_export_kept
from specloop.drafters.provenance import trained_on_prompts
from specloop.drafters.ranking import caching_in
from specloop.drafters.reloading import probe, require_same_after_reload
from specloop.engine import Engine
from specloop.errors import SpecloopError
from specloop.findings import Finding, as_records, messages
from specloop.progress import doing
from specloop.released import BLOCK_DRAFTER_DEPTH, EAGLE3_CPU_TREE
from specloop.rollouts.shards import Shard, roll_out, shard_requests, shard_texts
from specloop.rollouts.store import Store
from specloop.rollouts.text import Text
from specloop.storage import digest
from specloop.target import Target
from specloop.training import bundled
from specloop.training.code_keys import CodeKeys
from specloop.training.settings import Training, TrainingData
from specloop.training.sources import Sources, count_overlap, evaluation_findings, gather, read_prompts
from specloop.training.state import STATE_FILE, TrainingState, identity, lock_folder, own_classes
from specloop.training.teacher import Teacher
from specloop.training.trainer import ACCEPTANCE, Trainer, drafter_key, trainable_parameters
from specloop.training.trials import try_export
from specloop.training.validation import Validator, require_same_target, try_decoding


def train_drafter(
    engine: Engine,
    *,
    folder: str | os.PathLike[str],
    data: TrainingData | None = None,
    training: Training | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    group: "distributed.ProcessGroup | None" = None,
) -> dict[str, Any]:
    """Train the engine's drafter, and keep the weights with the highest acceptance length on held-out prompts.

    The drafter is saved to `folder`/drafter and loaded back, so that the engine then decodes with exactly what was
    exported. The same call with the same folder goes on where it stopped. Returns the `training` entry of results.json.

    The ranks of `group` each make this call with an engine of their own, share out the work, and get the same result.
    """
    data, path = data or TrainingData(), Path(folder).expanduser()
    return train_on(engine, read_prompts(data, path), path, data, training or Training(), cache_dir, group=group)


def train_on(
    engine: Engine,
    prompts: Sequence[Any],
    folder: Path,
    data: TrainingData,
    training: Training,
    cache_dir: str | os.PathLike[str] | None,
    evaluation_prompts: Sequence[Prompt] = (),
    drafter_settings: object = None,
    *,
    group: "distributed.ProcessGroup | None" = None,
    on_entry: Callable[[dict[str, float]], None] | None = None,
) -> dict[str, Any]:
    drafter, ranks = engine.drafter, Ranks(group)
    if not isinstance(drafter, TrainableDrafter):
        name = "none" if drafter is None else drafter.name
        remedy = "use one with weights of its own, such as eagle3, draft_model or a TrainableDrafter"
        if isinstance(drafter, Merged):
            remedy = "train each part alone, and merge the exports"
        raise SpecloopError(f"drafter {name} cannot be trained: {remedy}")
    if engine.learner is not None:
        raise SpecloopError("this engine trains online, and would learn the held-out prompts; train on one without")
    ranks.own(drafter.make_trainable)
    ranks.own(_match_stored_head, drafter, folder / STATE_FILE)
    ranks.own(trainable_parameters, drafter)
    ranks.first(drafter.check_export, folder / "drafter")
    sources = ranks.own(gather, engine.target, prompts, data)
    if evaluation_prompts:
        sources.findings += evaluation_findings(prompts, evaluation_prompts, data)
    for note in messages(sources.findings):
        ranks.say(f"Warning: {note}")
    # Said now, while there is time to stop. The evaluation finds it again, in the hashes that the drafter keeps.
    if evaluation_prompts and (shared := count_overlap(prompts, evaluation_prompts)):
        ranks.say(f"Warning: {trained_on_prompts(shared, len(evaluation_prompts)).message}")

    with (
        lock_folder(folder, ranks),
        seeded(training.seed, engine.target.device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        code = CodeKeys(drafter, training, folder, ranks)
        if not code.known:
            message = "This training cannot be resumed: it reads a global whose value cannot be hashed."
            sources.findings.append(Finding("unresumable_training", message))
        recipe = {"the drafter's code or settings": identity(drafter, folder, drafter_settings), **code.keys}
        recipe |= bundled.RECIPE
        store = Store(cache_dir, engine.target, ranks)
        sources.findings += store.findings

        def report(entry: dict[str, float]) -> None:
            ranks.own(code.on_entry, entry)
            if on_entry is not None:
                on_entry(entry)

        with code.watching(), caching_in(cache_dir):
            return _train(engine, drafter, sources, folder, data, training, store, recipe, ranks, report)


def _train(
    engine: Engine,
    drafter: TrainableDrafter,
    sources: Sources,
    folder: Path,
    data: TrainingData,
    training: Training,
    store: Store,
    recipe: dict[str, str],
    ranks: Ranks,
    on_entry: Callable[[dict[str, float]], None],
) -> dict[str, Any]:
    teacher = Teacher(engine.target, drafter.taps, training, engine.config.backend, drafter.target_kv_layers)
    held_out = shard_requests(sources.held_out, data.batch_size) if training.validations else []
    shards = held_out + _training_shards(sources, data.batch_size)
    replaying = ranks.own(_with_stored_tree, engine, drafter, folder / STATE_FILE)
    recipe |= {"target": store.target_key, "train.data": digest([s.key for s in shards]), "tree": repr(replaying.tree)}
    ranks.require_same({**recipe, "the drafter's taps": teacher.taps, "the run folder": folder.resolve().name})
    runs_unprepared = type(drafter).prepare is TrainableDrafter.prepare
    if runs_unprepared and own_classes(drafter):
        ranks.first(_try_export, drafter, engine.target)
        if training.validations:
            with _decoding_untrained(drafter):
                ranks.own(try_decoding, replaying, sources.held_out[0])
    doing("Rollouts: the target answers the training prompts")
    started = time.perf_counter()
    rolled, cached = roll_out(
        engine, shards, teacher.taps, store, ranks.say, batch_size=data.batch_size, features=data.features, ranks=ranks
    )
    rollout_seconds = ranks.first(lambda: time.perf_counter() - started)
    doing("Preparing to train the drafter")
    answers = list(chain.from_iterable(rolled[: len(held_out)]))
    texts = list(chain.from_iterable(rolled[len(held_out) :]))
    asked = [request for shard in held_out for request in shard.requests]
    validator = Validator(replaying, list(zip(asked, answers, strict=True)), ranks) if asked else None
    with blamed_on(f"drafter {drafter.name}"):
        ranks.own(lambda: drafter.prepare(teacher.statistics(texts)))
    if not runs_unprepared:
        ranks.first(_try_export, drafter, engine.target)

    fresh = drafter.needs_training
    with _decoding_untrained(drafter), drafter.as_trained(), _layers_on_host(engine, drafter, texts, ranks):
        if validator is not None:
            ranks.own(validator.try_out)
        trainer = Trainer(drafter, teacher, validator, texts, training, ranks, on_entry)
        state, resumed_at, precision = trainer.run(folder / STATE_FILE, recipe, fresh=fresh)
        del trainer  # frees the optimiser's memory before the layers come back
    doing("Exporting the drafter")
    ranks.own(require_same_target, engine)
    drafter.needs_training = False
    _export_and_reload(drafter, engine.target, sources.prompt_hashes, folder / "drafter", ranks)
    if resumed_at == state.step:
        message = f"No step was trained: {folder / STATE_FILE} holds a finished run, and its weights were used."
        sources.findings.append(Finding("reused_training", message))
    return {
        "texts": len(texts),
        "answer_tokens": sum(int(text.supervised.sum()) for text in texts),
        "held_out_texts": len(answers),
        "shards": len(shards),
        "cached_shards": cached,
        "steps": state.step,
        "best_step": state.best["step"],
        ACCEPTANCE: state.best.get(ACCEPTANCE),
        "precision": precision,
        "seconds": {"rollouts": rollout_seconds, "training": state.seconds},
        "history": state.history,
        "skipped_rows": sources.skipped_rows,
        "findings": as_records(sources.findings),
        "notes": messages(sources.findings),
    }


def _try_export(drafter: TrainableDrafter, target: Target) -> None:
    """A built-in format has `check_export` for this."""
    if own_classes(drafter) and not drafter.has_own_format:
        try_export(drafter, target)


@contextmanager
def _decoding_untrained(drafter: TrainableDrafter) -> Iterator[None]:
    """An engine refuses a drafter that needs training, and validation decodes with one."""
    needs_training = drafter.needs_training
    drafter.needs_training = False
    drafter.eval()
    try:
        yield
    finally:
        drafter.needs_training = needs_training


def _training_shards(sources: Sources, batch_size: int) -> list[Shard]:
    first = [request for request in sources.requests if not bundled.is_from_second_file(request.id)]
    second = [request for request in sources.requests if bundled.is_from_second_file(request.id)]
    answered = shard_requests(first, batch_size) + shard_requests(second, batch_size)
    return answered + shard_texts(sources.texts, batch_size)


def _export_and_reload(drafter: TrainableDrafter, target: Target, hashes: set[str], folder: Path, ranks: Ranks) -> None:
    trained = ranks.own(probe, drafter, target)
    with blamed_on(f"drafter {drafter.name}"):
        drafter.record_training(target, hashes)
        ranks.first(_export, drafter, folder, ranks)
        ranks.own(drafter.load, folder)
    ranks.own(_check_reloaded, drafter, target, trained)


def _export(drafter: TrainableDrafter, folder: Path, ranks: Ranks) -> None:
    with earlier_export_kept(folder) as kept:
        drafter.save(folder)
    if kept is not None and kept.exists():
        ranks.say(f"The other weights that {folder} held are now in {kept}.")


def _match_stored_head(drafter: TrainableDrafter, state: Path) -> None:
    if stored := TrainingState.stored_recipe(state).get("drafter"):
        drafter.match_training_state(lambda: drafter_key(drafter) == stored)


def _with_stored_tree(engine: Engine, drafter: TrainableDrafter, state: Path) -> Engine:
    """The engine to validate with: one with an earlier release's default tree, if the run began with that tree."""
    recipe, depth = TrainingState.stored_recipe(state), drafter.default_depth(engine.target)
    earlier_trees: list[TreeShape] = []
    if depth is not None and depth > BLOCK_DRAFTER_DEPTH and repr(engine.tree) == repr(Chain(depth)):
        earlier_trees.append(Chain(BLOCK_DRAFTER_DEPTH))
    if bundled.is_released(recipe):
        earlier_trees.append(DynamicTree(**EAGLE3_CPU_TREE))
    for tree in earlier_trees:
        if repr(tree) == recipe.get("tree"):
            return Engine(engine.target, drafter=drafter, tree=tree, backend=engine.config.backend)
    return engine


def _check_reloaded(drafter: TrainableDrafter, target: Target, trained: list[Tensor]) -> None:
    """The check runs the loss, which needs a head's weights in the type that they train in."""
    drafter.make_trainable()
    require_same_after_reload(drafter, target, trained)
    drafter.make_compact()


@contextmanager
def _layers_on_host(engine: Engine, drafter: TrainableDrafter, texts: Sequence[Text], ranks: Ranks) -> Iterator[None]:
    """Steps need only the target's embedding and `lm_head`, and validation replays stored answers."""
    target = engine.target
    if target.device.type != "cuda":
        yield
        return
    if not engine.has_unfinished_requests():
        engine.release_graphs()
    if not all(text.stored for text in texts):
        obstacle: str | None = "the hidden states are not kept on disk, so each step computes them"
    elif drafter.target_kv_layers:
        obstacle = f"drafter {drafter.name} reads their keys and values, so each step computes them"
    elif own_classes(drafter):
        obstacle = f"drafter {drafter.name} is your own class, and may use them"
    else:
        obstacle = target.offload.obstacle(processes=ranks.size)
    if obstacle is not None:
        ranks.say(f"Training: the target's layers stay on the GPU, because {obstacle}.")
        yield
        return
    with target.offload.on_host(keep=[*drafter.parameters(), *drafter.buffers()]) as size:
        ranks.say(f"Training: the target's layers, {size / 1e9:.2f} GB, are in host memory until training ends.")
        yield
