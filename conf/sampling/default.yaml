_target_: specloop.Sampling
temperature: 0.0  # greedy
top_k: 0
top_p: 1.0
min_p: 0.0
repetition_penalty: 1.0
presence_penalty: 0.0
frequency_penalty: 0.0
seed: 0  # null draws one, and records it
stop: []
ignore_eos: false
logprobs: null  # a count: keep each token's logprob, and those of that many likeliest tokens
# At most one of these guides the output.
json_schema: null  # a mapping, JSON text or a .json file
regex: null
grammar: null  # Lark or GBNF, as text or a file
guide_after: null  # free text up to this marker; null is the end of the reasoning that the prompt opens
