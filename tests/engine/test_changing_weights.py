"""An engine refuses stale weights, and follows the model after a refresh. transformers is the oracle."""

import copy
import re
from functools import partial

import pytest
import torch

import specloop
from examples import rl_loop
from specloop import Engine, Sampling, SpecloopError, Target
from specloop.evaluation import Rollout
from tests.models import random_prompts, tiny_model
from tests.target.test_refresh import shake

PROMPTS = random_prompts([40, 7])
SAMPLING = Sampling(temperature=1.0, seed=3, logprobs=0)
refused = partial(pytest.raises, SpecloopError, match=r"engine\.refresh_weights\(\)")


def small_model(**options):
    return tiny_model(**{"dtype": torch.float32, "num_hidden_layers": 1} | options)


def decode(engine, sampling=SAMPLING):
    return engine.generate(PROMPTS, max_new_tokens=6, sampling=sampling)


def assert_on_policy(engine, model):
    outputs = decode(engine)
    for output in outputs:
        tokens = torch.tensor([[*output.prompt_ids, *output.token_ids]], device=engine.target.device)
        with torch.no_grad():
            logprobs = model.eval()(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        assert output.logprobs == pytest.approx(logprobs[-len(output.token_ids) :, 0].tolist(), abs=1e-4)
    return outputs


def train(model, optimizer):
    tokens = torch.tensor([PROMPTS[0]], device=model.device)
    model.train()(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def stepping(**options):
    return lambda model: train(model, torch.optim.AdamW(model.parameters(), lr=0.01, **options))


def assert_refused_until_refreshed(engine, model):
    for _ in range(2):
        with refused():
            decode(engine)
    engine.refresh_weights()
    assert_on_policy(engine, model)


def test_five_optimiser_steps_with_dropout():
    model = tiny_model(dtype=torch.float32, attention_dropout=0.5).train()
    engine = Engine(Target(model), drafter=specloop.NGram(), batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(5):
        train(model, optimizer)
        engine.refresh_weights()
        assert model.training and not any(weight.is_inference() for weight in model.parameters())
        assert_on_policy(engine, model)
    assert engine.target.layout_version == 0


def copy_into_data(model):
    for weight, new in zip(model.parameters(), small_model(seed=1).parameters(), strict=True):
        weight.data.copy_(new)


def scale_mlp(model, factor):
    return model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: factor * output)


ROUTES = {
    "fused": stepping(fused=True),
    "foreach": stepping(foreach=True),
    "data.copy_": copy_into_data,
    "one row through data": lambda model: model.lm_head.weight.data[3].mul_(2),
    "data =": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    "load_state_dict": lambda model: model.load_state_dict(small_model(seed=1).state_dict()),
    "assign": lambda model: model.load_state_dict(small_model(seed=1).state_dict(), assign=True),
    "parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
    "module": lambda model: setattr(model.model.layers[0], "mlp", small_model(seed=1).model.layers[0].mlp),
    "hook": lambda model: scale_mlp(model, 30),
    "patch": lambda model: setattr(model.model.layers[0].mlp, "forward", lambda states: 30 * states),
    "dtype": lambda model: model.to(torch.float64),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_is_noticed_and_followed(route):
    model = small_model()
    engine = Engine(Target(model))
    decode(engine)
    ROUTES[route](model)
    assert_refused_until_refreshed(engine, model)


def test_one_hook_in_place_of_another():
    model = small_model()
    handle = scale_mlp(model, 30)
    engine = Engine(Target(model))
    handle.remove()
    scale_mlp(model, -30)
    assert_refused_until_refreshed(engine, model)


def test_a_refresh_follows_a_modules_numbers():
    model = small_model()
    engine = Engine(Target(model))
    model.model.layers[0].self_attn.scaling *= 20
    engine.refresh_weights()
    assert_on_policy(engine, model)


def test_a_trainers_switches_and_transformers_own_hooks_are_no_change():
    model = small_model()
    engine = Engine(Target(model))
    model.enable_input_require_grads()
    model.config.use_cache = False
    model.train()(torch.tensor(PROMPTS[:1]), output_hidden_states=True)
    decode(engine)
    engine.refresh_weights()
    assert engine.target.layout_version == 0


def test_one_value_written_through_data_is_found_by_the_hash():
    model = small_model()
    engine = Engine(Target(model))
    model.lm_head.weight.data[3, 5] = 9.0
    with refused():
        engine.check_weights()
    assert_refused_until_refreshed(engine, model)


def test_adapters():
    peft = pytest.importorskip("peft")
    config = partial(peft.LoraConfig, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(small_model(), config())
    model.add_adapter("other", config())
    engine = Engine(Target(model))
    with model.disable_adapter(), refused():
        decode(engine)
    assert_on_policy(engine, model)
    with model.disable_adapter():
        assert_refused_until_refreshed(engine, model)
    assert_refused_until_refreshed(engine, model)
    for change in (stepping(), lambda model: model.set_adapter("other"), lambda model: model.merge_adapter()):
        change(model)
        assert_refused_until_refreshed(engine, model)
    with model.disable_adapter(), pytest.raises(SpecloopError, match="unmerge_adapter"):
        engine.refresh_weights()


@pytest.mark.parametrize("route", ["fused", "data.copy_", "load_state_dict"])
def test_a_request_in_flight_is_refused(route):
    model = small_model()
    engine = Engine(Target(model))
    engine.add_request(PROMPTS[0])
    engine.step()
    ROUTES[route](model)
    with pytest.raises(SpecloopError, match=r"unfinished.*refresh_weights"):
        engine.refresh_weights()
    with refused():
        engine.step()
    assert not engine.has_unfinished_requests()


def test_every_engine_on_the_target_notices_a_refresh():
    model = small_model()
    target = Target(model)
    first, idle, busy = Engine(target), Engine(target), Engine(target)
    decode(idle)
    busy.add_request(PROMPTS[0])
    busy.step()
    shake(model)
    first.refresh_weights()
    with pytest.raises(SpecloopError, match=r"refreshed while.*in flight"):
        busy.step()
    for engine in (idle, busy):
        assert_on_policy(engine, model)


@pytest.mark.parametrize("route", ["load_state_dict", "assign"])
@pytest.mark.parametrize("kind", ["layer_skip", "draft_model"])
def test_a_drafter_that_equals_the_target_stays_equal(kind, route):
    model, twin = small_model(), small_model()
    drafter = specloop.LayerSkip(layers=[0]) if kind == "layer_skip" else specloop.DraftModel(twin)
    engine = Engine(Target(model), drafter=drafter)
    decode(engine)
    for each in (model, twin):
        ROUTES[route](each)
    engine.refresh_weights()
    for output in decode(engine, Sampling()):
        assert sum(output.accepted_per_step) == sum(output.proposed_per_step) > 0


def drafts(engine):
    outputs = engine.generate(PROMPTS[1:], max_new_tokens=4, trace=True)
    return [tree["tokens"] for tree in outputs[0].trees]


@pytest.mark.parametrize(
    ("device", "route"),
    [
        ("cpu", "load_state_dict"),
        pytest.param("cpu", "dtype", marks=pytest.mark.slow),
        pytest.param("cuda", "load_state_dict", marks=[pytest.mark.simulated_gpu, pytest.mark.slow]),
        pytest.param("cuda", "fused", marks=[pytest.mark.simulated_gpu, pytest.mark.slow]),
    ],
)
def test_a_head_keeps_its_own_weights_and_borrows_the_new_tables(device, route):
    def with_head(model):
        return Engine(Target(model), drafter=specloop.Eagle3(load_format="dummy", vocab_size=16, taps=[0, 1]))

    model = small_model().to(device)
    engine = with_head(model)
    before = drafts(engine)
    ROUTES[route](model)
    engine.refresh_weights()
    assert drafts(engine) == drafts(with_head(model))
    assert drafts(engine) != before or route == "dtype"


@pytest.mark.parametrize("part", ["drafter", "head"])
def test_loading_a_heads_old_state_leaves_the_target_alone(part):
    model = small_model()
    drafter = specloop.Eagle3(load_format="dummy", taps=[0, 1])
    engine = Engine(Target(model), drafter=drafter)
    module = drafter if part == "drafter" else drafter.head
    old_state = copy.deepcopy(module.state_dict())
    shake(model)
    engine.refresh_weights()
    trained, expected = copy.deepcopy(model), drafts(engine)
    module.load_state_dict(old_state)
    assert_on_policy(engine, trained)
    assert drafts(engine) == expected


def test_suffix_remembers_earlier_rollouts():
    model = small_model()
    engine = Engine(Target(model), drafter=specloop.SuffixDecoding())
    first, _ = engine.generate(PROMPTS, max_new_tokens=16)
    model.lm_head.weight.data.mul_(2)  # greedy tokens stay
    engine.refresh_weights()
    second, _ = engine.generate(PROMPTS, max_new_tokens=16)
    assert second.token_ids == first.token_ids and sum(second.accepted_per_step) > sum(first.accepted_per_step)


def test_graphs_survive_new_values_but_not_new_tensors(simulated_gpu):
    model = small_model().to("cuda")
    engine = Engine(Target(model), batch_size=2)
    decode(engine)
    shake(model)
    engine.refresh_weights()
    counts = simulated_gpu.reset_counts()
    assert_on_policy(engine, model)
    assert counts.replays and not counts.captures
    ROUTES["data ="](model)
    assert_refused_until_refreshed(engine, model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.simulated_gpu)])
def test_a_refresh_drops_the_cached_prefixes_of_every_engine(device):
    model = small_model().to(device)
    target = Target(model)
    engines = Engine(target), Engine(target)
    for engine in engines:
        decode(engine)
        assert decode(engine)[0].cached_tokens
    shake(model)
    engines[0].refresh_weights()
    for engine in engines:
        assert not assert_on_policy(engine, model)[0].cached_tokens


def test_a_rollout_is_filed_under_the_weights_that_gave_it(tmp_path):
    model = small_model()
    target = Target(model)
    roll = partial(Rollout, target, PROMPTS, max_new_tokens=6, cache_dir=tmp_path)
    old = roll()
    shake(model)
    target.refresh_weights()
    expected = [output.token_ids for output in decode(Engine(target), Sampling())]
    assert [output.token_ids for output in roll().outputs] == expected != [output.token_ids for output in old.outputs]
    with pytest.raises(SpecloopError, match="make a new one"):
        old.replay(Engine(target, drafter=specloop.NGram()))


def test_the_rl_example_stays_on_policy(capsys):
    rl_loop.main("tiny", rounds=3, samples=4, max_new_tokens=24)
    gaps = [float(gap) for gap in re.findall(r"gap (\S+)", capsys.readouterr().out)]
    assert len(gaps) == 3 and max(gaps) < 1e-4
