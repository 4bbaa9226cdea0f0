# The server's, for what a request leaves out. Null is the model's generation_config, or else off.
defaults:
  - default
  - _self_

temperature: null  # or else 1
top_k: null
top_p: null
min_p: null
repetition_penalty: null
presence_penalty: null
frequency_penalty: null
seed: null  # a fresh one for each request
stop: null
