"""python -m specloop.train_eval: build the parts from a config, train, evaluate, and report."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from specloop.cli.command import as_one_run, command, failures_reported, is_swept
from specloop.cli.config import build, job_config
from specloop.cli.engine import assemble_on, build_parts, connect
from specloop.cli.narration import announced, download_watcher, is_first_rank, job_name, narrated
from specloop.cli.settings import Settings
from specloop.progress import begin, doing

_ONLINE_EXPORT = "drafter_online"


def _compare(arguments: Sequence[str]) -> None:
    from specloop.compare.__main__ import main as compare  # imported late, for --help's sake

    compare(arguments)


@announced()
@as_one_run()
@command("config", compare=_compare)
def main(config: DictConfig) -> float | None:
    """Returns `eval.objective`, for Hydra's sweepers."""
    with failures_reported():
        if HydraConfig.get().mode is RunMode.MULTIRUN:
            _clean_up()
        return _job(job_config(config))


def _clean_up() -> None:
    from specloop.reporting.files import set_results_aside

    gc.collect()  # the job before may have left a drafter in a reference cycle
    set_results_aside(Path(HydraConfig.get().runtime.output_dir))  # a refused job must not count as finished


def _job(config: dict[str, Any]) -> float | None:
    job = job_name(is_swept)
    with narrated(aloud=is_first_rank(), job=job):
        # What is cheap to check comes before the model is loaded.
        doing("Reading the prompts and importing PyTorch", downloaded := download_watcher())
        settings = Settings(config, ranks=True)
        doing("Importing transformers and building the drafter", downloaded)
        parts, logger = build_parts(config), build("logger", config["logger"])

        # Imported late, so that --help and the errors above do not wait for them.
        from transformers.utils.logging import disable_progress_bar

        from specloop.cli.evaluation import EvaluationJob, logged_as, report_results
        from specloop.cli.training import TrainingJob
        from specloop.reporting.files import RunFolder
        from specloop.training.online import check_online_export

        training_job = TrainingJob(config)
        learner = training_job.learner
        disable_progress_bar()
        doing("Waiting for the other ranks")
        parallel = connect(settings)
        # The other ranks gave Hydra a scratch folder.
        path = parallel.world.first(Path, HydraConfig.get().runtime.output_dir)

    with narrated(path, aloud=parallel.writes, job=job):
        is_first_job = HydraConfig.get().mode is RunMode.RUN or HydraConfig.get().job.num == 0
        (begin if is_first_job else doing)(f"Loading {config['target'].get('name') or 'the target'}", downloaded)
        with assemble_on(parallel, settings, parts) as engine:
            evaluation_job = EvaluationJob(engine, settings, parallel)
            if learner is not None:
                check_online_export(engine.drafter, path / _ONLINE_EXPORT)
            folder = RunFolder(path) if parallel.writes else None
            on_entry = on_progress = None
            with ExitStack() as untimed:
                if parallel.writes and logger is not None:
                    logger.begin(settings.config, **logged_as(path))
                    untimed.callback(logger.pause)
                    on_entry = partial(logger.progress, "train")
                    on_progress = partial(logger.progress, "progress")
                group = parallel.data_group
                training = training_job.run(engine, path, settings.prompts, group=group, on_entry=on_entry)
            if learner is not None:
                evaluation_job.train_online(learner)
            results, turns = evaluation_job.run(folder, training, on_progress)
            doing("Saving the results")
            outputs = folder.save(results, turns, engine.target.tokenizer) if folder else []
            if learner is not None and learner.progress.updates:
                learner.save(path / _ONLINE_EXPORT)
            if settings.profile:
                evaluation_job.profile(folder)
        objective = parallel.on_writer(lambda: results["metrics"][settings.objective])  # each rank steers a sweeper
    if parallel.writes:
        report_results(results, outputs, path, logger, report=settings.report)
    return objective


if __name__ == "__main__":
    main()
