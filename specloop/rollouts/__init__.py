"""The one store of the target's answers and features, for training and replay alike."""
