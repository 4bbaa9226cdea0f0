"""Writes a run's results to its folder, the terminal, an HTML report and W&B."""

from specloop.reporting.report import Report, show
from specloop.reporting.wandb_logger import WandbLogger

__all__ = ["Report", "WandbLogger", "show"]
