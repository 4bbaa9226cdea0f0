"""python -m specloop.train_eval: build the parts from a config, train, evaluate, and report."""

import gc
import re
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from specloop.cli.config import CONFIG_DIR, build, refusals_without_traceback, require_keys, resolved
from specloop.data import Prompt, load_prompts
from specloop.errors import SpecloopError, require_int

_GROUPS = ("target", "drafter", "tree", "verifier", "sampling", "data", "engine", "train", "cache_dir", "logger")
_DATA_KEYS = ("path", "limit", "categories", "max_new_tokens", "column", "chat", "seed")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_BUNDLED_LIMIT = 18  # three of each category: a few minutes on two cores


@hydra.main(config_path=CONFIG_DIR, config_name="config", version_base="1.3")
def main(config: DictConfig) -> float | None:
    """Returns the speed-up, as the objective for Hydra's sweepers."""
    if HydraConfig.get().mode is RunMode.MULTIRUN:
        gc.collect()  # the job before may have left a model in a reference cycle
    with refusals_without_traceback():
        return _job(resolved(config))


def _job(config: dict[str, Any]) -> float | None:
    # What is cheap to check comes before the model is loaded.
    require_keys("the config", config, _GROUPS)
    _require_present(config, _GROUPS)
    prompts = _prompts(config["data"])
    config["sampling"]["stop"] = _unescaped(config["sampling"].get("stop"))
    sampling, tree, verifier, drafter, logger = (
        build(group, config[group]) for group in ("sampling", "tree", "verifier", "drafter", "logger")
    )

    # Imported late, so that --help and the errors above do not wait for them.
    from transformers.utils.logging import disable_progress_bar

    from specloop.cli.training import TrainingJob
    from specloop.evaluation import conditions
    from specloop.evaluation.live import LiveEvaluation
    from specloop.evaluation.summary import in_input_order, summarise
    from specloop.reporting.files import RunFolder, output_row
    from specloop.reporting.terminal import print_results, with_progress

    training_job = TrainingJob(config)
    disable_progress_bar()
    target = build("target", config["target"])
    engine = build("engine", config["engine"], target, drafter=drafter, tree=tree, verifier=verifier)
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=config["data"]["max_new_tokens"], sampling=sampling)

    job = HydraConfig.get()
    folder, rounds = RunFolder(Path(job.runtime.output_dir)), []
    training = training_job.run(engine, folder.path, prompts)
    for round in with_progress(evaluation, sum(len(prompt.turns) for prompt in prompts)):
        folder.save_progress(round.turns)
        rounds.append(round)
    turns = in_input_order(rounds)
    results = {
        "config": config,
        "environment": conditions.environment(engine),
        **summarise(rounds),
        "training": training,
        "notes": conditions.notes(evaluation, turns) + (training["notes"] if training else _unused(job.overrides.task)),
    }
    folder.save(results, turns)
    print_results(results)
    print(f"Results: {folder.path}")

    if logger is not None:
        outputs = [{**output_row(turn), "prompt": target.tokenizer.decode(turn.output.prompt_ids)} for turn in turns]
        group = Path(job.sweep.dir).name if job.mode is RunMode.MULTIRUN else None
        name = " ".join(job.overrides.task)[:120] or "defaults"
        logger.log(
            results,
            outputs,
            folder=folder.path,
            name=name,
            group=group,
            history=training["history"] if training else (),
        )
    if any(divergence["kind"] == "fault" for divergence in results["divergences"]):
        raise SpecloopError("the output differs from plain decoding by more than rounding explains")
    if failed := results["counts"]["failed_turns"]:
        raise SpecloopError(f"{failed} of {len(turns)} turns failed; the notes give each one's error")
    return results["metrics"]["speedup"]


def _prompts(data: dict[str, Any]) -> list[Prompt]:
    require_keys("data", data, _DATA_KEYS)
    _require_present(data, _DATA_KEYS, prefix="data.")
    require_int("data.max_new_tokens", data["max_new_tokens"], 1)
    path, limit = data["path"], data["limit"]
    if limit == "auto":
        limit = _BUNDLED_LIMIT if path is None else None
    options = {key: data[key] for key in ("categories", "column", "chat", "seed")}
    return load_prompts(path and str(path), limit=limit, **options)


def _unescaped(stop: Any) -> Any:
    """Hydra's overrides have no way to write a line break."""
    if isinstance(stop, list):
        return list(map(_unescaped, stop))
    return re.sub(r"\\([nrt\\])", lambda found: _ESCAPES[found[1]], stop) if isinstance(stop, str) else stop


def _unused(overrides: list[str]) -> list[str]:
    if any(override.lstrip("+").startswith(("train.", "train/")) for override in overrides):
        return ["Nothing was trained, so the train settings have no effect; train.enabled=true trains a loaded head."]
    return []


def _require_present(config: dict[str, Any], keys: tuple[str, ...], prefix: str = "") -> None:
    for key in keys:
        if key not in config:
            raise SpecloopError(f"{prefix}{key} was deleted from the config, and the run needs it")


if __name__ == "__main__":
    main()
