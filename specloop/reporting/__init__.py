"""Where a run's figures go: its folder, the terminal and W&B."""

from specloop.reporting.wandb_logger import WandbLogger

__all__ = ["WandbLogger"]
