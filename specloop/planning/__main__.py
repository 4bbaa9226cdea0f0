"""python -m specloop.planning: the main job's overrides, and a prediction in place of a decode."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from specloop import progress
from specloop.cli.command import command, is_swept, refusals_without_traceback
from specloop.cli.config import job_config, require_exactly, shipped_config
from specloop.cli.engine import assemble, build_parts
from specloop.cli.narration import announced, job_name, narrated
from specloop.cli.settings import Settings
from specloop.errors import SpecloopError, require_flag

if TYPE_CHECKING:
    from specloop.engine import Engine
    from specloop.evaluation.rollout import Rollout

_PLAN_KEYS = ("depth", "width", "nodes", "repeats", "remeasure")
_PLANNED_BATCH_SIZES = [1, 2, 4, 8]
_PROJECTED_BATCH_SIZES = [1, 2, 4, 8, 16, 32, 64, 128]


@announced()
@command("planning")
def main(config: DictConfig) -> None:
    with refusals_without_traceback(), narrated(aloud=True, job=job_name(is_swept)):
        progress.doing("Importing PyTorch and loading the models")
        _job(job_config(config))


def _job(config: dict[str, Any]) -> None:
    defaults = shipped_config("planning")["planning"]
    projection_defaults = {key: value for key, value in defaults.items() if key not in (*_PLAN_KEYS, "batch_sizes")}
    options = projection_defaults | config["planning"]  # a plan's own config need not hold a projection's keys
    require_exactly("planning", options, defaults)
    settings = Settings({group: keys for group, keys in config.items() if group != "planning"})
    folder = Path(HydraConfig.get().runtime.output_dir)
    if options["device"] is None:
        _require_defaults(options, projection_defaults, "is for a projection, which needs planning.device too")
        _plan(config, settings, folder)
    else:
        plan_defaults = {key: defaults[key] for key in _PLAN_KEYS}
        _require_defaults(options, plan_defaults, "is for a plan on this device; a projection prices the given tree")
        _project(config, options, settings, folder)


def _require_defaults(options: dict[str, Any], defaults: dict[str, Any], reason: str) -> None:
    for key, default in defaults.items():
        if options[key] != default:
            raise SpecloopError(f"planning.{key} {reason}")


def _project(config: dict[str, Any], options: dict[str, Any], settings: Settings, folder: Path) -> None:
    # Imported late, so that --help and the errors above do not wait for them.
    from specloop.planning.measure import require_sizes
    from specloop.planning.projection import report
    from specloop.planning.projection.caveats import kind_of
    from specloop.planning.projection.deployment import Deployment
    from specloop.planning.projection.models import read_model
    from specloop.planning.projection.projector import Question, require_no_lengths
    from specloop.planning.projection.tracing import trace
    from specloop.planning.projection.workload import Workload

    require_flag("planning.replay", options["replay"])
    serving = options["engine"], options["tensor_parallel"], options["kv_dtype"]
    deployments = [Deployment(device, *serving) for device in _listed(options, "device", [])]
    batch_sizes = _listed(options, "batch_sizes", _PROJECTED_BATCH_SIZES)
    require_sizes("planning.batch_sizes", batch_sizes, 1)
    name = config["target"].get("name") if options["model"] is None else options["model"]
    model = read_model(name, options["quantization"])
    parts = build_parts(config)
    if parts["drafter"] is None:
        raise SpecloopError("with drafter=none there is nothing to project; choose a drafter")
    if parts["policy"] is not None:
        raise SpecloopError("a projection prices the same tree at every step; set policy=none")

    lengths = options["prompt_tokens"], options["new_tokens"]
    progress.begin("Pricing the steps of the target and the drafter")
    draft = trace(parts["drafter"], model, parts["tree"])
    workload = Workload.of_lengths(*lengths)
    question = Question(model, kind_of(parts["drafter"]), draft, workload, options["acceptance_length"])
    if options["replay"]:
        require_no_lengths(*lengths)
        engine = _trained_engine(config, parts | {"tree": draft.tree})
        question = question.following(engine, _rollout(engine, settings))
    projections = question.curves(deployments, batch_sizes, overlap=options["overlap"])
    report.save(projections, folder, config)
    report.print_projections(projections, folder)


def _listed(options: dict[str, Any], key: str, default: list[Any]) -> list[Any]:
    value = default if options[key] is None else options[key]
    if value == []:
        raise SpecloopError(f"planning.{key} must not be empty")
    return value if isinstance(value, list) else [value]


def _trained_engine(config: dict[str, Any], parts: dict[str, Any]) -> "Engine":
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    engine = assemble(config, parts)
    if getattr(engine.drafter, "needs_training", False):
        raise SpecloopError("planning trains nothing; set drafter.checkpoint to the drafter/ folder of a training run")
    return engine


def _rollout(engine: "Engine", settings: Settings) -> "Rollout":
    from specloop.evaluation.rollout import Rollout

    progress.begin("Decoding the prompts with the target, unless its answers are cached")
    return Rollout(
        engine.target,
        settings.prompts,
        max_new_tokens=settings.max_new_tokens,
        sampling=settings.sampling,
        cache_dir=settings.cache_dir,
        batch_size=settings.batch_size,
    )


def _plan(config: dict[str, Any], settings: Settings, folder: Path) -> None:
    options = {key: config["planning"][key] for key in (*_PLAN_KEYS, "batch_sizes")}
    if options["batch_sizes"] is None:
        options["batch_sizes"] = _PLANNED_BATCH_SIZES
    require_flag("planning.remeasure", remeasure := options.pop("remeasure"))
    parts, sampling = build_parts(config), settings.sampling

    # Imported late, so that --help and the errors above do not wait for them.
    from specloop.planning import files
    from specloop.planning.costs import CostModel
    from specloop.planning.measure import conditions
    from specloop.planning.planner import check_options, plan
    from specloop.storage import digest

    engine = _trained_engine(config, parts)
    check_options(engine, **options)
    rollout = _rollout(engine, settings)

    asked = config["target"], config["drafter"], options["repeats"]
    key = digest(conditions(engine, sampling), asked, rollout.cache.key, _layer_sizes(engine))
    stored = rollout.cache.store.folder.parents[1] / "costs" / f"{key}.json"
    # A researcher's own code changes under the same name.
    reusable = stored.exists() and not remeasure and _is_built_in(config["drafter"])
    costs = CostModel.load(stored) if reusable else None
    if costs and not {engine.config.batch_size, *options["batch_sizes"]} <= set(costs.batch_sizes):
        costs = None  # a step's time is not linear across a wide gap
    progress.begin("Replaying each tree, and timing steps unless their costs are stored")
    result = plan(engine, rollout, costs=costs, **options)
    if result.costs is not costs and not result.costs.noisy:
        result.costs.save(stored)

    files.save(result, folder, config)
    if result.costs is costs:
        print("The costs are from an earlier job; planning.remeasure=true times them again.")
    files.print_plan(result, folder)


def _layer_sizes(engine: "Engine") -> list[list[int]]:
    """A checkpoint's folder may come to hold a head of another size."""
    weights: Any = getattr(engine.drafter, "parameters", tuple)()
    return [list(weight.shape) for weight in weights]


def _is_built_in(drafter: dict[str, Any]) -> bool:
    return drafter["_target_"].startswith("specloop.") and not drafter.get("fn")


if __name__ == "__main__":
    main()
