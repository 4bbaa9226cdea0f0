"""What the families' checkpoint code shares: files, the layouts of config.json, and strict loading of tensors."""
