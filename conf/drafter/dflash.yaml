_target_: specloop.DFlash
checkpoint: null  # a hub id or a folder; without one, a head is trained first
revision: null
load_format: auto  # dummy: random weights
vocab_size: null  # a fresh head keeps the whole vocabulary, as serving engines need; a loaded head is trimmed to this size
quantization: null  # q8_0 or q4_0: draft with quantised weights, on a CPU; training and exports are not quantised
greedy: false  # true: draft the likeliest tokens even for a sampled request
taps: null  # indices into the target's hidden_states. Default: the checkpoint's, or [2, L // 2, L - 3] for L layers
layers: null  # a fresh head's layers. Default: 2
block_size: null  # a fresh head's tokens per block, including the root. Default: 6
anchors: 64  # blocks drawn from each training text
decay: null  # each depth's loss weight, relative to the previous depth. Default: D-PACE for a fresh dflash head, else 0.7
layout: auto  # the export's layout: specforge or speculators
engine: null  # vllm, sglang or llama.cpp: refuse, before training, a head that this engine cannot serve
head: null  # file.py:Class, a subclass of specloop.DFlashHead
context_limit: null  # the longest text to draft for. Default: the target's context
window: null  # attend only to this many recent positions, for long contexts
stop: null  # file.py:name, a function of logits and states that ends a draft
config_overrides: {}  # keys of the checkpoint's config.json: +drafter.config_overrides.norm_output=false
