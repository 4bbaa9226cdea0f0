"""What the commands share. Only they know Hydra, and no config object travels below them."""
