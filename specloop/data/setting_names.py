"""The generation settings of OpenAI, vLLM, SGLang, Ollama, lm-eval and transformers that `Sampling` does not have."""

from typing import Any

SPELLINGS = {
    **dict.fromkeys(("stop_strings", "stop_sequences", "until"), "stop"),
    **dict.fromkeys(("max_output_tokens", "max_gen_toks", "num_predict"), "max_tokens"),
    **dict.fromkeys(("guided_grammar", "ebnf"), "grammar"),
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}

# What specloop cannot apply, under the values at which it does nothing. False equals 0, and True equals 1.
_BY_IDLE_VALUES: list[tuple[tuple[Any, ...], str]] = [
    ((0,), "min_tokens min_new_tokens min_length no_repeat_ngram_size encoder_no_repeat_ngram_size mirostat"),
    ((0,), "epsilon_cutoff eta_cutoff penalty_alpha diversity_penalty"),
    ((1,), "n best_of num_return_sequences num_beams num_beam_groups typical_p tfs_z length_penalty"),
    ((1,), "encoder_repetition_penalty guidance_scale"),
    ((-1,), "repeat_last_n thinking_token_budget"),
    ((False,), "use_beam_search early_stopping continue_final_message include_stop_str_in_output no_stop_trim"),
    ((False,), "echo raw token_healing remove_invalid_values watermarking add_special_tokens use_mtp is_assistant"),
    ((True,), "add_generation_prompt skip_special_tokens spaces_between_special_tokens detokenize"),
    ((True,), "parallel_tool_calls penalize_newline"),
    (({}, []), "logit_bias sequence_bias stop_token_ids allowed_token_ids suppress_tokens begin_suppress_tokens"),
    (({}, []), "bad_words bad_words_ids force_words_ids guided_choice structured_outputs guided_decoding"),
    (({}, []), "logits_processors custom_params extra_args vllm_xargs logprob_token_ids prompt_logprob_token_ids"),
    (("auto",), "tool_choice function_call"),
    (("disabled",), "truncation"),
    (("medium",), "verbosity"),
    ((["text"],), "modalities"),
    ((), "truncate_prompt_tokens chat_template template suffix max_length max_time num_ctx num_keep top_h dola_layers"),
    ((), "eos_token_id forced_bos_token_id forced_eos_token_id decoder_start_token_id stop_regex"),
    ((), "exponential_decay_length_penalty watermarking_config repetition_detection custom_logit_processor"),
    ((), "structural_tag guided_whitespace_pattern prompt_logprobs prompt_logprob_start lora_path"),
    ((), "think think_end_token reasoning text max_tool_calls web_search_options previous_response_id"),
    # The run's drafter and tree decide these.
    ((), "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit"),
    ((), "assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type"),
    ((), "prompt_lookup_num_tokens max_matching_ngram_size"),
]
UNSUPPORTED = {name: values for values, names in _BY_IDLE_VALUES for name in names.split()}

# These say how another engine runs or reports, and change no token. Mirostat's two do nothing while it is off.
WITHOUT_EFFECT = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "transformers_version", "_from_model_config", "_commit_hash"),
    *("stream", "stream_options", "stream_interval", "output_kind", "flat_logprobs"),
    *("num_gpu", "main_gpu", "num_thread", "num_batch", "use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta"),
}
