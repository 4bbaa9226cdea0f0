_target_: specloop.MTP
checkpoint: null  # a hub id or a folder; without one, the target's own modules are used, or fresh ones are trained
revision: null
load_format: auto  # dummy: random weights
vocab_size: null  # a fresh head defaults to 8192 on a CPU and 32000 on a GPU; a loaded head is trimmed to this size
quantization: null  # q8_0 or q4_0: draft with quantised weights, on a CPU; training and exports are not quantised
greedy: false  # true: draft the likeliest tokens even for a sampled request
modules: null  # 1 reuses one module at every depth; more give each depth its own. Default: all the checkpoint's, or 1
passes: null  # how many draft steps training unrolls. Default: 3
decay: 0.8  # each depth's loss weight, relative to the previous depth
engine: null  # vllm, sglang or llama.cpp: refuse, before training, a head that this engine cannot serve
head: null  # file.py:Class, a subclass of specloop.MTPHead
context_limit: null  # the longest text to draft for. Default: the target's context
window: null  # attend only to this many recent positions, for long contexts
stop: null  # file.py:name, a function of logits and states that ends a draft
config_overrides: {}  # keys of the checkpoint's config.json: +drafter.config_overrides.norm_output=false
