"""What every op promises: no host reads, empty batches, and clear errors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import specloop_kernels as kernels
from specloop_kernels import runtime
from specloop_kernels.backend import HAS_TRITON
from tests.kernels.calls import every_op
from tests.kernels.inputs import ints, sampling

each_call = pytest.mark.parametrize("name", every_op("cpu"))


def test_every_op_has_a_call():
    called = {name.split("/")[0] for name in every_op("cpu")}
    assert called >= set(kernels.__all__) - {"SamplingParams", "pack_bits", "resolve_backend"}


@each_call
def test_reads_no_value_on_the_host(name, backend, monkeypatch):
    """Fake tensors have no values, so any read or value-dependent shape raises."""
    launches = []
    monkeypatch.setattr(runtime, "_run_interpreted", lambda kernel, *args, **constants: launches.append(kernel))
    with FakeTensorMode():
        every_op("cpu")[name](backend=backend)
    assert len(launches) in ((1, 2, 3) if backend == "triton" else (0,))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@each_call
def test_replays_in_a_cuda_graph(name, backend):
    call = every_op("cuda")[name]
    expected = call(backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(backend=backend)
    graph.replay()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@each_call
def test_empty_batch(name, backend, device):
    def shapes(batch):
        result = every_op(device, batch=batch)[name](backend=backend)
        return [part.shape for part in (result if isinstance(result, tuple) else [result]) if part is not None]

    assert shapes(0) == [(0, *shape[1:]) for shape in shapes(1)]


@each_call
def test_unknown_backend(name):
    with pytest.raises(ValueError, match="'cuda': choose one of auto, triton, native, torch"):
        every_op("cpu")[name](backend="cuda")


@each_call
@pytest.mark.parametrize(
    "spoil",
    [lambda tensor: tensor[None], lambda tensor: tensor.short(), lambda tensor: tensor.tolist()],
    ids=["rank", "dtype", "list"],
)
def test_every_tensor_is_checked(name, spoil):
    call = every_op("cpu")[name]
    for index, arg in enumerate(call.args):
        if isinstance(arg, torch.Tensor):
            with pytest.raises((TypeError, ValueError), match=r"^\w+ must (be|have shape) "):
                call.func(*call.args[:index], spoil(arg), *call.args[index + 1 :], **call.keywords)


LOGITS, TREE, ONE = torch.zeros(1, 2, 6), ints([[-1, 0]]), ints([1])
MATCH = LOGITS, TREE, TREE, sampling({}), TREE
NGRAM = {"min_ngram": 1, "max_ngram": 2, "depth": 3}
ERRORS = {
    "unit stride": lambda: kernels.choose_tokens(LOGITS[:, :, ::2]),
    "at least one token": lambda: kernels.choose_tokens(LOGITS[:, :, :0]),
    "needs positions": lambda: kernels.choose_tokens(LOGITS, sampling({})),
    "must be SamplingParams": lambda: kernels.verify_match(LOGITS, TREE, TREE, None, TREE),
    r"params.temperature must have shape \[1\]": lambda: kernels.truncation_threshold(LOGITS, sampling({}, {})),
    "thresholds must be torch.float32": lambda: kernels.choose_tokens(LOGITS, sampling({}), TREE, thresholds=TREE),
    "live must be torch.bool": lambda: kernels.choose_tokens(LOGITS, live=TREE),
    r"tokens must have shape \[1, 2\], got \[1, 1\]": lambda: kernels.verify_greedy(LOGITS, TREE[:, :1], TREE),
    "parents must be on cpu": lambda: kernels.verify_greedy(LOGITS, TREE, TREE.to("meta")),
    r"draft_logits must have shape \[1, 2, 6\]": lambda: kernels.verify_block(*MATCH, ONE, draft_logits=LOGITS[:, :1]),
    "draft_logits must have unit stride": lambda: kernels.verify_block(
        *MATCH, ONE, draft_logits=torch.zeros(1, 6, 2).mT
    ),
    "uniforms must be torch.float32": lambda: kernels.verify_rejection(*MATCH, ONE, uniforms=TREE),
    "unknown rule": lambda: kernels.verify_rejection(*MATCH, ONE, rule="blocks"),
    "width must be at least 0": lambda: kernels.verify_traversal(*MATCH, ONE, width=-1),
    "epsilon must be between 0 and 1": lambda: kernels.verify_typical(*MATCH, epsilon=2, delta=0.3),
    "delta must be between 0 and 1": lambda: kernels.verify_relaxed(*MATCH, top_k=1, delta=float("nan")),
    "top_k must be at least 1": lambda: kernels.verify_relaxed(*MATCH, top_k=0, delta=0.3),
    "enabled must be torch.bool": lambda: kernels.verify_relaxed(*MATCH, top_k=1, delta=0.3, enabled=ONE),
    "1 to 256 nodes, got 257": lambda: kernels.tree_mask(ints([[-1] * 257])),
    "vocab_size": lambda: kernels.gumbel_noise(ONE, ONE, 0),
    "min_ngram <= max_ngram": lambda: kernels.ngram_search(TREE, ONE, **NGRAM | {"min_ngram": 3}),
    "depth": lambda: kernels.ngram_search(TREE, ONE, **NGRAM | {"depth": -1}),
    "matches must be 1 to 64": lambda: kernels.ngram_search(TREE, ONE, **NGRAM, matches=65),
    "earliest, latest": lambda: kernels.ngram_search(TREE, ONE, **NGRAM, pick="first"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_resolve_backend():
    assert [kernels.resolve_backend("auto", kind) for kind in ("cuda:1", "mps")] == ["triton", "torch"]
    assert kernels.resolve_backend("triton", torch.device("cpu")) == "triton"
    assert kernels.resolve_backend("torch", "cuda") == "torch"
    with pytest.raises(ValueError, match="not on mps"):
        kernels.resolve_backend("triton", "mps")
