"""Tiny random models, and transformers' own decoding as the oracle."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import specloop
from specloop.core.sequences import Sequences
from specloop.target import KVCache

VOCAB = 61
WINDOW = 5

_COMMON = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=128,
    initializer_range=0.25,
    bos_token_id=None,
    eos_token_id=None,
    pad_token_id=None,
    vocab_size=VOCAB,
)
_ALTERNATING = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
_ROUTED = dict(
    moe_intermediate_size=16,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
)
FAMILIES = {
    "llama": {},
    "qwen2": dict(use_sliding_window=True, **_ALTERNATING),
    "qwen3": dict(use_sliding_window=True, **_ALTERNATING),
    "mistral": dict(sliding_window=WINDOW),
    "phi3": dict(sliding_window=WINDOW),
    "olmo2": {},
    "gemma2": dict(attn_logit_softcapping=1.0, final_logit_softcapping=5.0, tie_word_embeddings=False, **_ALTERNATING),
    "gemma3_text": dict(tie_word_embeddings=False, **_ALTERNATING),
    "smollm3": dict(use_sliding_window=True, no_rope_layers=[1, 0], **_ALTERNATING),
    "granite": dict(attention_multiplier=0.3, logits_scaling=2.0, residual_multiplier=0.7),
    "mixtral": dict(num_local_experts=4, sliding_window=WINDOW),
    "qwen3_moe": dict(
        moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2, use_sliding_window=True, sliding_window=WINDOW
    ),
    "glm4_moe": _ROUTED,
    "deepseek_v3": dict(
        num_key_value_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=4,
        v_head_dim=6,
        **_ROUTED,
    ),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, max_position_embeddings=131072, **_ALTERNATING),
    "gpt2": {},
    "gpt_neox": {},
    "opt": dict(ffn_dim=48, word_embed_proj_dim=16, init_std=0.25),
    # These three state their window or chunk only through the mask.
    "qwen2_moe": dict(
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        num_experts=4,
        num_experts_per_tok=2,
        use_sliding_window=True,
        **_ALTERNATING,
    ),
    "phimoe": dict(num_local_experts=4, sliding_window=WINDOW),
    "llama4_text": dict(
        intermediate_size_mlp=48, num_local_experts=2, attention_chunk_size=WINDOW, no_rope_layers=[1, 0]
    ),
}


def tiny_model(family="llama", *, seed=0, dtype=torch.float64, **overrides):
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return model.to(dtype).eval()


def target_maker(make_model):
    """A function `(*args, device="cpu", **options) -> Target`. Only a CPU's are kept: a device lasts for one test."""

    def make(*args, device="cpu", **options):
        if device == "cpu":
            return kept(*args, **options)
        return specloop.Target(make_model(*args, **options).to(device))

    @cache
    @torch.inference_mode(False)  # whichever test asks first, a later one may need gradients
    def kept(*args, **options):
        return specloop.Target(make_model(*args, **options))

    return make


tiny_target = target_maker(tiny_model)


def perturbed(model, scale=0.02):
    """A model that agrees with `model` often, but not always."""
    twin = type(model)(model.config).to(model.device, model.dtype).eval()
    if model.get_output_embeddings().bias is not None:
        twin.get_output_embeddings().bias = torch.nn.Parameter(model.get_output_embeddings().bias.clone())
    generator = torch.Generator().manual_seed(1)
    twin.load_state_dict(
        {name: w + scale * torch.randn(w.shape, generator=generator).to(w) for name, w in model.state_dict().items()}
    )
    return twin


def random_prompts(lengths, seed=0, vocab=VOCAB):
    rng = random.Random(seed)
    return [[rng.randrange(vocab) for _ in range(length)] for length in lengths]


def reference(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


def scripted(prompts, continuations, guess=lambda truth, position: truth):
    """A drafter that knows the answers. `guess(truth, position)` may spoil them; position counts the new tokens."""

    def propose(history, max_tokens):
        for prompt, continuation in zip(prompts, continuations, strict=True):
            position = len(history) - len(prompt)
            if position >= 0 and history == prompt + continuation[:position]:
                return guess(continuation[position : position + max_tokens], position)
        raise AssertionError(f"the engine left the expected text: {history}")

    return propose


def wrong(token):
    return (token + 1) % VOCAB


def right_up_to(count):
    return lambda truth, position: truth[:count] + [wrong(token) for token in truth[count:]]


def last_sibling_is_right(truth, position):
    return [[*truth[:depth], wrong(truth[depth])] for depth in range(len(truth))] + [truth[: position % 5]]


def static(engine):
    """The GPU's mode on a CPU: padded shapes and no reads."""
    return engine.variant(static=True)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.simulated_gpu)]
# The ways in which a step runs: on a CPU, on a CPU with padded shapes, and on the simulated GPU.
MODES = ["trimmed", "padded", pytest.param("graphs", marks=pytest.mark.simulated_gpu)]


def device_for(mode):
    return "cuda" if mode == "graphs" else "cpu"


def in_mode(mode, engine):
    """For an engine whose target is on `device_for(mode)`."""
    assert engine.config.graphs == (mode == "graphs")
    return static(engine) if mode == "padded" else engine


def open_cache(specs, *, slots, positions, backend="torch"):
    sizes = dict(slots=slots, max_length=positions, margin=0)
    cache = KVCache(specs, **sizes, dtype=torch.float32, device=torch.device("cpu"), backend=backend)
    cache.resize(slots * positions)
    for row in range(slots):
        cache.open(row, positions)
    return cache


def forbid_decoding(monkeypatch):
    """A replay may still run."""
    run = specloop.Engine.run

    def replay_only(engine, requests):
        assert engine.scorer is not engine.target, "the target decoded"
        return run(engine, requests)

    monkeypatch.setattr(specloop.Engine, "run", replay_only)


def quick_first(cases, count=1):
    """Parameters of which `make test` runs only the first `count`."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (place >= count)) for place, case in enumerate(cases)]


def bare_sequences(*, eos_ids=(), device="cpu", backend="torch", **options):
    """With no target behind them."""
    state = SimpleNamespace(pools=())
    options |= dict(eos_ids=eos_ids, device=torch.device(device), backend=backend)
    return Sequences(vocab_size=1000, new_state=lambda sequences: state, **options)
