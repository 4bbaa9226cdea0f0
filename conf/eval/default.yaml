mode: live  # replay measures only acceptance, on the target's cached outputs (a rollout)
baseline: timed  # cached takes plain decoding's tokens from a rollout, so there is no speed-up
arrival_rate: null  # Poisson arrivals per second; null keeps engine.batch_size in flight
objective: auto  # the metric that a job returns: speedup, else tokens_per_second, or acceptance_length in a replay
batch_size: 32  # the batch size of rollouts and replays
metrics: []  # task metrics: final_number, exact_match, choice, or file.py:name
unmixed: false  # true times each category separately, so that each has a speed-up at any batch size
count_repeats: false  # true counts repeated prompts, although the drafter may remember their answers
trace: 20  # how many prompts have their draft trees and rejections recorded
report: true  # write report.html
