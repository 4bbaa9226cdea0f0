# The server's defaults for fields that a request omits. null takes the model's generation_config, or else is off.
defaults:
  - default
  - _self_

temperature: null  # 1 if the model sets no temperature
top_k: null
top_p: null
min_p: null
repetition_penalty: null
presence_penalty: null
frequency_penalty: null
seed: null  # a random seed for each request
stop: null
