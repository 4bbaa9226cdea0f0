"""A GPU's first half hour: python -m experiments.gpu. docs/maintainers/gpu.md describes it."""
