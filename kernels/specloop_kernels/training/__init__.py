"""The losses that train a drafter."""
