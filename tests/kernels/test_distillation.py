import pytest
import torch
from torch.testing import assert_close

from specloop_kernels import native
from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.training import distillation
from specloop_kernels.training.distillation import KINDS, distillation_loss
from tests.kernels.inputs import INF, NAN, each_dtype, strided

each_kind = pytest.mark.parametrize("kind", KINDS)


def oracle(draft, target, kind, upstream, eta=3.0, coverage=None):
    """Loss, acceptance, agrees and gradient, by plain autograd in float64."""
    draft = draft.double().requires_grad_()
    p, log_q = target.double().softmax(1), draft.log_softmax(1)
    alpha = torch.minimum(p if coverage is None else coverage[:, None] * p, log_q.exp()).sum(1)
    cross_entropy = -(p * log_q.where(p > 0, 0)).sum(1)
    weight = torch.exp(-eta * alpha.detach())
    loss = {
        "soft_ce": cross_entropy,
        "lk_log": -alpha.log(),
        "lk_hybrid": weight * (cross_entropy + p.xlogy(p).sum(1)) + (1 - weight) * (1 - alpha),
    }[kind]
    (gradient,) = torch.autograd.grad(loss, draft, upstream.double())
    return loss.detach(), alpha.detach(), draft.argmax(1) == target.argmax(1), gradient


@pytest.fixture(params=["torch", "triton", "native"])
def backend(request, device):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if request.param == "native" and not (device.type == "cpu" and native.available()):
        pytest.skip("no native kernels for this device")
    return request.param


@pytest.fixture
def run(backend, device, small_blocks, monkeypatch):
    """The same four from the op, on padded views, in several blocks and chunks."""
    monkeypatch.setattr(distillation, "CPU_CHUNK", 80)

    def run(draft, target, kind, upstream, coverage=None, **options):
        draft, target = strided(draft.to(device), NAN).requires_grad_(), strided(target.to(device), NAN)
        coverage = None if coverage is None else strided(coverage.to(device), NAN)
        result = distillation_loss(draft, target, kind=kind, coverage=coverage, backend=backend, **options)
        (gradient,) = torch.autograd.grad(result.loss, draft, upstream.to(result.loss))
        return tuple(part.detach().cpu() for part in (*result, gradient))

    return run


def assert_equals_oracle(run, draft, target, kind, upstream=None, **options):
    upstream = torch.randn(len(draft)) if upstream is None else upstream
    loss, acceptance, agrees, gradient = run(draft, target, kind, upstream, **options)
    expected = oracle(draft.clone(), target, kind, upstream, **options)
    dtype = torch.promote_types(torch.result_type(draft, target), torch.float32)
    noise = 20 * torch.finfo(dtype).eps
    assert_close((loss, acceptance), (expected[0].to(dtype), expected[1].to(dtype)), rtol=noise, atol=noise)
    assert torch.equal(agrees, expected[2])
    assert gradient.dtype == draft.dtype
    assert_close(gradient.double(), expected[3], rtol=noise + 2 * torch.finfo(draft.dtype).eps, atol=noise)


@each_kind
@each_dtype
def test_equals_autograd(run, kind, dtype):
    target = 2 * torch.randn(5, 37, dtype=torch.float64)
    draft = target + torch.randn(5, 37) * torch.tensor([0.1, 0.5, 1, 2, 8])[:, None]
    assert_equals_oracle(run, draft.to(dtype), target.to(dtype), kind)


@each_kind
@pytest.mark.parametrize("vocab", [1, 16, 48])
def test_coverage_and_eta(run, kind, vocab):
    draft, target = torch.randn(2, 3, vocab, dtype=torch.float64)
    assert_equals_oracle(run, draft, target, kind, eta=0.7, coverage=torch.rand(3, dtype=torch.float64))


@each_kind
@pytest.mark.parametrize("vocab", [1, 15, 16, 49])
def test_coverage_in_float32(run, kind, vocab):
    assert_equals_oracle(run, *torch.randn(2, 3, vocab), kind, eta=0.7, coverage=torch.rand(3))


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.float64, torch.float16)]
)
def test_mixed_dtypes(run, dtypes):
    assert_equals_oracle(run, *(torch.randn(2, 20).to(dtype) for dtype in dtypes), "lk_hybrid")


@each_kind
def test_large_logits_lose_no_precision(run, kind):
    assert_equals_oracle(run, torch.randn(2, 37) + 1e4, torch.randn(2, 37) - 1e4, kind)


def test_a_loss_scale_lifts_small_float16_gradients(run):
    draft, target = torch.tensor([[0, -20.0]]).half(), torch.tensor([[0, -30.0]]).half()
    upstream = torch.tensor([2.0**17])
    expected = oracle(draft, target, "soft_ce", upstream)[3]
    assert_close(run(draft, target, "soft_ce", upstream)[3][0, 1], expected[0, 1].half(), rtol=2e-3, atol=0)


@each_kind
def test_masked_tokens(run, kind):
    """Whole blocks of the target are -inf, first and last, and the draft masks some of the same tokens."""
    draft, target = torch.randn(2, 3, 40)
    target[0, :33] = target[1, 3:] = target[2, ::2] = draft[0, :20] = draft[2, 4] = -INF
    target[0] -= 200
    assert_equals_oracle(run, draft, target, kind)


@each_kind
def test_a_wholly_masked_target_teaches_nothing(run, kind):
    loss, acceptance, _, gradient = run(torch.randn(1, 20), torch.full((1, 20), -INF), kind, torch.ones(1))
    assert loss.isfinite().all()
    assert acceptance == 0
    assert not gradient.any()


@each_kind
def test_vanishing_acceptance(run, kind):
    """Alpha is tiny, then subnormal, then 0, under a loss scale."""
    target = torch.tensor([[0, -80.0], [0, -95.0], [0, -1e4]])
    loss, acceptance, _, gradient = run(target.flip(1), target, kind, torch.full((3,), 65536.0))
    expected = oracle(target.flip(1), target, kind, torch.full((3,), 65536.0))
    assert acceptance[2] == 0
    assert loss.isfinite().all()
    assert gradient.isfinite().all()
    exact = slice(1 if kind == "lk_log" else 3)
    assert_close((loss[exact], gradient[exact]), (expected[0][exact].float(), expected[3][exact].float()))


@each_kind
def test_a_perfect_draft_is_accepted_and_left_alone(run, kind):
    logits = torch.randn(2, 37)
    _, acceptance, agrees, gradient = run(logits, logits, kind, torch.ones(2))
    assert_close((acceptance, gradient), (torch.ones(2), torch.zeros(2, 37)), rtol=0, atol=1e-6)
    assert agrees.all()


@each_kind
def test_nan_shows_in_its_own_row(run, kind):
    draft, target = torch.randn(2, 3, 20)
    draft[0, 17] = target[1, 2] = NAN
    loss, acceptance, _, gradient = run(draft, target, kind, torch.ones(3))
    assert loss.isnan().tolist() == acceptance.isnan().tolist() == [True, True, False]
    assert gradient[2].isfinite().all()


def test_argmax_ties_go_to_the_lowest_token(run):
    draft, target = torch.zeros(2, 3, 48)
    draft[:, [18, 20, 40]] = 1
    target[[0, 1, 2], [18, 20, 40]] = 1
    assert run(draft, target, "soft_ce", torch.ones(3))[2].tolist() == [True, False, False]


@each_kind
def test_no_rows(run, kind):
    result = run(torch.zeros(0, 5), torch.zeros(0, 5), kind, torch.ones(0))
    assert [part.shape for part in result] == [(0,), (0,), (0,), (0, 5)]


def test_only_the_loss_and_the_draft_take_part_in_autograd(backend, device):
    draft, target, coverage = (torch.rand(shape, device=device, requires_grad=True) for shape in [(2, 9), (2, 9), 2])
    options = {"kind": "lk_hybrid", "coverage": coverage, "backend": backend}
    result = distillation_loss(draft, target, **options)
    assert [part.requires_grad for part in result] == [True, False, False]
    result.loss.mean().backward(retain_graph=True)
    once = draft.grad.clone()
    result.loss.mean().backward()
    assert torch.equal(draft.grad, 2 * once)
    assert target.grad is None
    assert coverage.grad is None
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_close(distillation_loss(draft, target, **options), result, rtol=0, atol=0)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_triton_keeps_only_its_inputs_and_row_statistics(device):
    draft, target = torch.randn(2, 3, 100, dtype=torch.bfloat16, device=device)
    loss = distillation_loss(draft.requires_grad_(), target, kind="lk_hybrid", backend="triton").loss
    large = [saved.data_ptr() for saved in loss.grad_fn.saved_tensors if saved.numel() > 3 * 4]
    assert large == [draft.data_ptr(), target.data_ptr()]


LOGITS = torch.zeros(2, 6)
ERRORS = {
    "choose one of soft_ce, lk_log, lk_hybrid": {"kind": "kl"},
    "eta must be finite and not negative": {"eta": -1.0},
    r"coverage must have shape \[2\]": {"coverage": torch.ones(2, 1)},
    r"target_logits must have shape \[2, 6\]": {"target_logits": LOGITS[:, :5]},
    "target_logits must have unit stride": {"target_logits": torch.zeros(6, 2).T},
    "at least one token": {"draft_logits": LOGITS[:, :0], "target_logits": LOGITS[:, :0]},
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(ValueError, match=message):
        distillation_loss(**{"draft_logits": LOGITS, "target_logits": LOGITS, "kind": "soft_ce"} | ERRORS[message])
