mode: live  # replay: acceptance from one rollout of the target, with no speeds
baseline: timed  # of a live run. cached: its tokens come from the rollout, and there is no speed-up
arrival_rate: null  # requests a second, at random times; null keeps engine.batch_size in flight
objective: auto  # the metric that a job returns: speedup, else tokens_per_second, or acceptance_length in a replay
batch_size: 32  # requests in flight in the rollout and in a replay
metrics: []  # task metrics: final_number, exact_match, choice, or file.py:name
unmixed: false  # true: a round holds one category, so that each has a speed-up at any batch size
count_repeats: false  # true: a repeated prompt counts even though the drafter may remember its answer
trace: 20  # the first prompts, which keep each step's tree, and why its draft failed
report: true  # write report.html
