_target_: specloop.DraftModel
name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id, a folder or a GGUF file, with any tokenizer
revision: null
load_format: auto
trust_remote_code: false
greedy: false  # true: draft the likeliest tokens even for a sampled request
quantization: null  # takes the values of target.quantization. If name is the target's own, a quantised copy of the target drafts
vocab_size: null  # trim lm_head to this many tokens, keeping those that the target uses most
window: null  # read at most this many tokens of a long text: the first four, and the most recent
