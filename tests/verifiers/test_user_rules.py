from types import SimpleNamespace

import numpy as np
import pytest
import torch

from examples.rejection import verify
from specloop import Chain, DraftModel, Engine, FunctionVerifier, Sampling, SpecloopError, StaticTree
from tests.host_reads import guard_steps
from tests.models import VOCAB, perturbed, random_prompts, reference, static, tiny_target, tokens_of

PROMPTS = random_prompts([2, 5, 3])
SAMPLED = Sampling(temperature=0.7, top_k=12)


@pytest.fixture(params=["function", "kernel"])
def rule(request):
    if request.param == "function":
        return verify
    pytest.importorskip("triton")
    from examples.triton_rejection import verify as kernel

    return kernel


def engine(rule, **options):
    drafter = DraftModel(perturbed(tiny_target().model))
    return Engine(tiny_target(), drafter=drafter, tree=StaticTree(depth=2), verifier=rule, **options)


def test_a_function_gets_the_true_p_and_q():
    calls = []

    def spy(tree, p, q, rng):
        calls.append(SimpleNamespace(tree=tree, p=p, q=q))
        return [0], p[0].argmax()

    def law(model, text):
        with torch.no_grad():
            logits = model(torch.tensor([text])).logits[0, -1] / 0.7
        return logits.masked_fill(logits < logits.topk(12).values[-1], -torch.inf).softmax(0).numpy()

    engine(spy).generate(PROMPTS[:1], max_new_tokens=4, sampling=SAMPLED)
    prompt_pass, step = calls[:2]
    tree, model = step.tree, tiny_target().model
    assert len(prompt_pass.tree) == 1 and tree.parents == [-1, 0, 0, 1, 1, 2] and tree.children(1) == [3, 4]
    texts = [PROMPTS[0] + tree.tokens[:1]]
    for node, parent in enumerate(tree.parents[1:], start=1):
        texts.append([*texts[parent], tree.tokens[node]])
        q = law(perturbed(model), texts[parent])
        q[[tree.tokens[sibling] for sibling in tree.children(parent) if sibling < node]] = 0
        np.testing.assert_allclose(step.q[node], q / q.sum(), atol=1e-5)
    np.testing.assert_allclose(step.p, [law(model, text) for text in texts], atol=1e-5)
    assert step.q[0, tree.tokens[0]] == 1


def test_the_generator_is_new_for_each_request_and_step():
    draws = []

    def spy(tree, p, q, rng):
        draws.append(rng.random())
        return [], 0

    engine(spy, batch_size=2).generate([PROMPTS[0]] * 2, max_new_tokens=4, sampling=SAMPLED)
    assert len(set(draws)) == len(draws) == 8


def test_output_repeats_whatever_the_batch_and_a_greedy_request_is_greedy(rule):
    mixed = [SAMPLED, Sampling(), SAMPLED]
    alone, together = (engine(rule, batch_size=n).generate(PROMPTS, max_new_tokens=6, sampling=mixed) for n in (1, 3))
    assert alone == together and sum(alone[0].accepted_per_step) > 0
    assert alone[1].token_ids == reference(tiny_target().model, PROMPTS[1], 6)
    assert engine(rule).verifier.lossless is None


@pytest.mark.parametrize("node", [0, 1])
def test_nan_logits_fail_their_own_request_where_the_path_meets_them(rule, node):
    class Poisoned(FunctionVerifier):
        def __call__(self, logits, tree, sequences, depths):
            if logits.shape[1] > 1 and sequences.first_row == 0:
                logits[0, node, 5] = torch.nan
            return super().__call__(logits, tree, sequences, depths)

    target = tiny_target()
    engine = Engine(target, drafter=DraftModel(target), tree=Chain(depth=2), verifier=Poisoned(rule), batch_size=2)
    failed, other = engine.generate(PROMPTS[:2], max_new_tokens=5)
    assert failed.finish_reason == "error" and failed.token_ids == reference(target.model, PROMPTS[0], 1 + node)
    assert other.token_ids == reference(target.model, PROMPTS[1], 5)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, r"None; expected \(a list of nodes, a token id\)"),
        (([0], 1, 2), "expected"),
        (([0], 1.0), "expected"),
        ((0, 1), "expected"),
        (([0, 3], 1), "not a path"),
        (([0, 1, 2], 1), "not a path"),
        (([0, -1], 1), "not a path"),
        (([0], VOCAB), "outside the vocabulary"),
        (([0], -1), "outside the vocabulary"),
    ],
)
def test_a_bad_return_names_the_verifier(result, message):
    def mine(tree, p, q, rng):
        return result if len(tree) > 1 else ([0], 0)

    with pytest.raises(SpecloopError, match=f"verifier mine returned .*{message}"):
        engine(mine).generate(PROMPTS, max_new_tokens=4)


def test_an_exception_names_the_verifier_and_its_line():
    def mine(tree, p, q, rng):
        return 1 / 0

    with pytest.raises(SpecloopError, match=r"verifier mine raised ZeroDivisionError.*test_user_rules.py, line"):
        engine(mine).generate(PROMPTS)


def kernel_from(tmp_path, body, arguments="tokens, parents, p, q, seeds, last, token"):
    pytest.importorskip("triton")
    path = tmp_path / "rule.py"
    path.write_text(
        "import triton\nimport triton.language as tl\n@triton.jit\n"
        f"def mine({arguments}, ROWS: tl.constexpr, N: tl.constexpr, V: tl.constexpr):\n    {body}\n"
    )
    return f"{path}:mine"


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (dict(body="pass"), r"mine returned node -1 and token -1 \(-1 if not stored\)"),
        (dict(body="tl.store(last, 0); tl.store(token, V - 1)"), "token 63.*from 0 to 60"),
        (dict(body="tl.store(last, N); tl.store(token, 0)"), r"node 1 .*one of the nodes \[0\]"),
        (dict(body="tl.store(last, missing)"), "verifier mine raised .*missing"),
        (dict(body="pass", arguments="p, q"), r"takes \(p, q, ROWS, N, V\); expected \(tokens, parents"),
    ],
)
def test_a_bad_kernel_is_named(tmp_path, kernel, message):
    with pytest.raises(SpecloopError, match=message):
        engine(FunctionVerifier(kernel_from(tmp_path, **kernel))).generate(PROMPTS[:1], max_new_tokens=3)


@pytest.mark.parametrize("rule", ["kernel"], indirect=True)
def test_around_a_kernel_nothing_is_read_on_the_host(monkeypatch, rule):
    from torch._C import DisableTorchFunction
    from torch.utils._python_dispatch import _disable_current_modes

    from specloop_kernels import runtime

    def unguarded(*arguments, launch=runtime.launch, **constants):  # the interpreter itself runs on the host
        with DisableTorchFunction(), _disable_current_modes():
            launch(*arguments, **constants)

    expected = tokens_of(engine(rule, batch_size=2).generate(PROMPTS, max_new_tokens=5, sampling=SAMPLED))
    monkeypatch.setattr(runtime, "launch", unguarded)
    steps = guard_steps(monkeypatch)
    outputs = static(engine(rule, batch_size=2)).generate(PROMPTS, max_new_tokens=5, sampling=SAMPLED)
    assert steps and tokens_of(outputs) == expected


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["kernel"], indirect=True)
def test_the_example_kernel_compiles_for_a_gpu(rule):
    import triton
    from triton.backends.compiler import GPUTarget

    constants = dict(ROWS=1, N=8, V=1024)
    types = {name: "constexpr" if name in constants else "*i64" for name in rule.arg_names} | dict(p="*fp32", q="*fp32")
    source = triton.compiler.ASTSource(rule, types, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
