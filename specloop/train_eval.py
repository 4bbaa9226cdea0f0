"""python -m specloop.train_eval: build the parts from a config, train, evaluate, and report."""

import gc
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from specloop.cli.compose import assemble, build_parts
from specloop.cli.config import CONFIG_DIR, build, refusals_without_traceback, resolved
from specloop.cli.settings import Settings


@hydra.main(config_path=CONFIG_DIR, config_name="config", version_base="1.3")
def main(config: DictConfig) -> float | None:
    """Returns `eval.objective`, for Hydra's sweepers."""
    if HydraConfig.get().mode is RunMode.MULTIRUN:
        gc.collect()  # the job before may have left a drafter in a reference cycle
    with refusals_without_traceback():
        return _job(resolved(config))


def _job(config: dict[str, Any]) -> float | None:
    # What is cheap to check comes before the model is loaded.
    settings = Settings(config)
    parts, logger = build_parts(config), build("logger", config["logger"])

    # Imported late, so that --help and the errors above do not wait for them.
    from transformers.utils.logging import disable_progress_bar

    from specloop.cli.evaluation import EvaluationJob
    from specloop.cli.publishing import publish, require_success
    from specloop.cli.training import TrainingJob
    from specloop.reporting.files import RunFolder

    training_job = TrainingJob(config)
    disable_progress_bar()
    with assemble(config, parts) as engine:
        evaluation_job = EvaluationJob(engine, settings)
        folder = RunFolder(Path(HydraConfig.get().runtime.output_dir))
        training = training_job.run(engine, folder.path, settings.prompts)
        results, turns = evaluation_job.run(folder, training)
        outputs = folder.save(results, turns, engine.target.tokenizer)
        if settings.profile:
            evaluation_job.profile(folder)
    publish(results, outputs, folder.path, logger, report=settings.report)
    require_success(results)
    return results["metrics"][settings.objective]


if __name__ == "__main__":
    main()
