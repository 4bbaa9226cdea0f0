"""Every objective is better when it is higher, and Hydra's optimising sweepers minimise unless they are told."""

from enum import Enum

from omegaconf import DictConfig, OmegaConf, read_write

from specloop.errors import SpecloopError

# The keys of Nevergrad's and Ax's sweepers, and the values that maximise. A default looks like a user's choice there.
_FLAGS = {"optim.maximize": True, "ax_config.experiment.minimize": False}


def maximise(hydra: DictConfig) -> None:
    """Turn a sweeper's default direction round. One that the user set stays, as a metric of theirs may be a cost."""
    sweeper = hydra.sweeper
    if isinstance(sweeper.get("direction"), Enum):  # Optuna's default; a user's is a string
        with read_write(sweeper):
            sweeper.direction = "maximize"
    given = {override.lstrip("+").partition("=")[0] for override in hydra.overrides.hydra}
    for key, wanted in _FLAGS.items():
        if OmegaConf.select(sweeper, key, default=wanted) != wanted and f"hydra.sweeper.{key}" not in given:
            raise SpecloopError(
                f"this sweeper would report the worst job as the best; set hydra.sweeper.{key}={str(wanted).lower()}"
            )
