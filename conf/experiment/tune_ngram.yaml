# @package _global_
# Optuna searches the n-gram drafter's settings by replay. It needs `-m`, and hydra-optuna-sweeper.
defaults:
  - override /logger: none
  - override /hydra/sweeper: optuna

eval:
  mode: replay
  report: false
hydra:
  sweeper:
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0  # a failed trial does not end the search
    sampler:
      seed: 0
    params:
      drafter.min_ngram: range(1, 3)
      drafter.max_ngram: range(3, 8)
      drafter.pick: choice(earliest, latest)
