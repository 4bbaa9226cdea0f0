"""python -m specloop.planning: the main job's overrides, and a prediction in place of a decode."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from specloop.cli.command import command, refusals_without_traceback
from specloop.cli.config import job_config, require_exactly, shipped_config
from specloop.cli.engine import assemble, build_parts
from specloop.cli.settings import Settings
from specloop.errors import SpecloopError, require_flag

if TYPE_CHECKING:
    from specloop.engine import Engine


@command("planning")
def main(config: DictConfig) -> None:
    with refusals_without_traceback():
        _job(job_config(config))


def _job(config: dict[str, Any]) -> None:
    options = dict(config["planning"])
    require_exactly("planning", options, shipped_config("planning")["planning"])
    require_flag("planning.remeasure", remeasure := options.pop("remeasure"))
    settings = Settings({group: keys for group, keys in config.items() if group != "planning"})
    parts, sampling = build_parts(config), settings.sampling

    # Imported late, so that --help and the errors above do not wait for them.
    from transformers.utils.logging import disable_progress_bar

    from specloop.evaluation.rollout import Rollout
    from specloop.planning import files
    from specloop.planning.costs import CostModel
    from specloop.planning.measure import conditions
    from specloop.planning.planner import check_options, plan
    from specloop.storage import digest

    disable_progress_bar()
    engine = assemble(config, parts)
    if getattr(engine.drafter, "needs_training", False):
        raise SpecloopError("planning trains nothing; set drafter.checkpoint to the drafter/ folder of a training run")
    check_options(engine, **options)
    print("Rolling the target out, or finding that in the cache", flush=True)
    rollout = Rollout(
        engine.target,
        settings.prompts,
        max_new_tokens=settings.max_new_tokens,
        sampling=sampling,
        cache_dir=settings.cache_dir,
        batch_size=settings.batch_size,
    )

    asked = config["target"], config["drafter"], options["repeats"]
    key = digest(conditions(engine, sampling), asked, rollout.cache.key, _layer_sizes(engine))
    stored = rollout.cache.store.folder.parents[1] / "costs" / f"{key}.json"
    # A researcher's own code changes under the same name.
    reusable = stored.exists() and not remeasure and _is_built_in(config["drafter"])
    costs = CostModel.load(stored) if reusable else None
    if costs and not {engine.config.batch_size, *options["batch_sizes"]} <= set(costs.batch_sizes):
        costs = None  # a step's time is not linear across a wide gap
    print("Replaying each tree, and timing steps unless their costs are stored", flush=True)
    result = plan(engine, rollout, costs=costs, **options)
    if result.costs is not costs and not result.costs.noisy:
        result.costs.save(stored)

    folder = Path(HydraConfig.get().runtime.output_dir)
    files.save(result, folder, config)
    files.print_plan(result, folder)
    if result.costs is costs:
        print("The costs are from an earlier job; planning.remeasure=true times them again.")


def _layer_sizes(engine: "Engine") -> list[list[int]]:
    """A checkpoint's folder may come to hold a head of another size."""
    weights: Any = getattr(engine.drafter, "parameters", tuple)()
    return [list(weight.shape) for weight in weights]


def _is_built_in(drafter: dict[str, Any]) -> bool:
    return drafter["_target_"].startswith("specloop.") and not drafter.get("fn")


if __name__ == "__main__":
    main()
