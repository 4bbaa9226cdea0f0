_target_: specloop.Sampling
temperature: 0.0  # greedy
top_k: 0
top_p: 1.0
min_p: 0.0
repetition_penalty: 1.0
presence_penalty: 0.0
frequency_penalty: 0.0
seed: 0  # null picks a seed, which the results record
stop: []
ignore_eos: false
logprobs: null  # keep each token's logprob, and this many top alternatives
# At most one of these guides the output.
json_schema: null  # a mapping, JSON text or a .json file
regex: null
grammar: null  # Lark or GBNF, as text or a file
guide_after: null  # the guide starts after this text. null waits for the end of any reasoning that the prompt opens
