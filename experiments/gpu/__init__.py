"""A GPU's first half hour: python -m experiments.gpu. docs/benchmarks.md describes it."""
