"""A KV cache in 16 bits under an fp32 model."""

import pytest
import torch
from transformers import DynamicCache

import specloop
from specloop import Engine, Sampling, SpecloopError, Target
from specloop.evaluation import conditions
from specloop.evaluation.lossless import LosslessCheck
from specloop.target import Block
from specloop.target.fingerprint import target_digest
from specloop.target.kv_dtype import requested
from specloop_kernels import native
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import FAMILIES, perturbed, random_prompts, tiny_model, tokens_of

needs_native = pytest.mark.skipif(not native.available(), reason="no C compiler")
each_matmul = pytest.mark.parametrize("matmul", ["auto", "torch"])
TEXT = torch.tensor(random_prompts([90]))


def model_of(family="llama", **overrides):
    return (tiny_model if family in FAMILIES else tiny_hybrid)(family, dtype=torch.float32, **overrides)


@torch.inference_mode()
def read_in_chunks(target, size):
    """The logits after TEXT, and the state."""
    state = target.new_cache(slots=1, positions=TEXT.shape[1])
    for start in range(0, TEXT.shape[1], size):
        block = Block.prompt(TEXT[:, start : start + size], row=0, start=start, score_last=True)
        (output,) = target.forward(state, [block])
    return output.logits[0, 0], state


class GivenCache(DynamicCache):
    """Makes transformers attend to the keys and values of `state`, which must be its own, rounded."""

    def __init__(self, state, dtype):
        super().__init__()
        self.state, self.rounding = state, torch.finfo(dtype).eps

    def update(self, keys, values, layer, *_, **__):
        held = self.state[layer].read(slice(0, 1), keys.shape[2])
        torch.testing.assert_close(held, (keys, values), rtol=self.rounding / 2, atol=2e-5)
        return held


@each_matmul
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_tokens_attend_to_rounded_keys_and_values_and_nothing_else_changes(matmul, dtype):
    model = model_of("gemma2")
    target = Target(model, matmul=matmul, kv_dtype=dtype)
    logits, state = read_in_chunks(target, 37)
    assert state.kv.store.dtype == dtype
    assert target.kv_bytes_per_token == state.kv.token_bytes == 2 * 2 * (8 + 8) * 2
    expected = model(TEXT, past_key_values=GivenCache(state, dtype)).logits[0, -1]
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=2e-5)


@needs_native
@pytest.mark.parametrize("kv_dtype", ["float32", "float16"])
def test_logits_are_bit_equal_in_any_chunks(kv_dtype):
    target = Target(model_of("qwen2", head_dim=64, sliding_window=70), kv_dtype=kv_dtype)
    whole, _ = read_in_chunks(target, 90)
    assert all(torch.equal(read_in_chunks(target, size)[0], whole) for size in (1, 7, 65))


@pytest.mark.parametrize(
    ("family", "matmul"),
    [
        ("qwen2", "auto"),
        pytest.param("gemma2", "torch", marks=pytest.mark.slow),
        pytest.param(next(iter(HYBRIDS)), "auto", marks=pytest.mark.slow),
    ],
)
def test_speculation_equals_plain_decoding_and_passes_the_lossless_check(family, matmul):
    model = model_of(family)
    target = Target(model, matmul=matmul, kv_dtype="bfloat16")
    draft = Target(perturbed(model, 0.01), matmul=matmul, kv_dtype="float16")
    engine = Engine(target, drafter=specloop.DraftModel(draft), tree=specloop.StaticTree(), batch_size=2)
    asked = dict(max_new_tokens=10, sampling=Sampling(temperature=0.8, seed=2))
    prompts = random_prompts([33, 9, 40])
    plain = Engine(target).generate(prompts, **asked)
    requests = engine.make_requests(prompts, trace=True, **asked)
    outputs = engine.run(requests).outputs
    assert tokens_of(outputs) == tokens_of(plain)
    assert not any(check.failed for check, _ in LosslessCheck(engine)(requests, outputs, plain))


def test_the_prefix_cache_keeps_features_unrounded_and_layer_skip_shares_the_cache():
    target, prompts = Target(model_of(num_hidden_layers=4), kv_dtype="float16"), random_prompts([40])
    plain = tokens_of(Engine(target, prefix_cache=False).generate(prompts, max_new_tokens=8))
    shown = []

    class Tapping(specloop.LayerSkip):
        taps = (1,)

        def observe_prompt(self, *arguments):
            shown.append(arguments[-1].clone())

    engine = Engine(target, drafter=Tapping(layers=[0, 1, 3]))
    first, again = (engine.generate(prompts, max_new_tokens=8) for _ in range(2))
    assert again[0].cached_tokens and tokens_of(first) == tokens_of(again) == plain
    assert torch.equal(shown[1], shown[0][:, : shown[1].shape[1]])


def with_large(projection, model):
    getattr(model.model.layers[1].self_attn, projection).weight.data *= 2**17
    return model


@each_matmul
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_at_load_is_refused(matmul, projection):
    with pytest.raises(SpecloopError, match=r"overflow float16; set target\.kv_dtype=bfloat16"):
        Target(with_large(projection, model_of()), matmul=matmul, kv_dtype="float16")


@each_matmul
def test_a_key_that_overflows_later_fails_its_request_though_it_scores_minus_infinity(matmul):
    model, rare = model_of("gpt2", n_layer=1, tie_word_embeddings=False), 1
    block, table = model.transformer.h[0], model.transformer.wte.weight.data
    block.ln_1.weight.data[0] = 1
    table[:, 0] = model.transformer.wpe.weight.data[:, 0] = 0
    table[rare, 0] = 100
    weight, bias = block.attn.c_attn.weight.data, block.attn.c_attn.bias.data
    weight[:, 0], bias[0] = 0, -1e-5  # a query channel that is always negative
    weight[0, 32] = 2e4  # its key channel, which only the rare token drives past 65,504
    engine = Engine(Target(model, matmul=matmul, kv_dtype="float16"))
    failed, sound = engine.generate([[5, rare, 7], [5, 6, 7]], max_new_tokens=2)
    assert "set target.kv_dtype=bfloat16" in failed.error
    assert not sound.error


@needs_native
def test_integer_blocks_get_fp16_unless_their_values_are_large(tmp_path):
    model = model_of(intermediate_size=64)
    model.save_pretrained(tmp_path / "usual")
    with_large("v_proj", model).save_pretrained(tmp_path / "large")
    target = Target.from_pretrained(tmp_path / "usual", quantization="q8_0")
    drafter = specloop.DraftModel(tmp_path / "large", quantization="q8_0")
    Engine(target, drafter=drafter).generate([[5, 6, 7]], max_new_tokens=2)
    assert target.kv_dtype == torch.float16
    assert drafter.prompt_pools()[0].store.dtype == torch.bfloat16


def test_only_a_rounded_cache_changes_the_digest_and_the_environment():
    model = model_of()
    targets = [Target(model, matmul="torch", kv_dtype=name) for name in ("auto", "float32", "float16", "bfloat16")]
    digests = list(map(target_digest, targets))
    assert digests[0] == digests[1] and len(set(digests)) == 3
    recorded = [conditions.environment(Engine(target)).get("kv_dtype") for target in targets]
    assert recorded == [None, None, "float16", "bfloat16"]


def test_bad_settings_are_refused():
    with pytest.raises(SpecloopError, match=r"target\.kv_dtype"):
        Target.from_pretrained("tiny", kv_dtype="int8")
    with pytest.raises(SpecloopError, match="no narrower than the model's bfloat16"):
        Target(tiny_model(dtype=torch.bfloat16), kv_dtype="float32")
    with pytest.raises(SpecloopError, match="on a GPU"):
        requested("float16", torch.float32, torch.device("cuda"))
