"""Where a run's figures go: its folder, the terminal, a page, a notebook and W&B."""

from specloop.reporting.report import Report, show
from specloop.reporting.wandb_logger import WandbLogger

__all__ = ["Report", "WandbLogger", "show"]
