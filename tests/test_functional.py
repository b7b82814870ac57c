"""Values, gradients and `torch.func` transforms of the functional API."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torchmetrics.functional.text import perplexity as torchmetrics_perplexity

from ppl_metrics.functional import cross_entropy, entropy, perplexity, token_nll
from tests.support.helpers import approx, compute_reference_ce, compute_reference_nll, compute_reference_ppl

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGER_DTYPES = [
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]


@given(
    st.lists(st.integers(1, 4), max_size=4),
    st.sampled_from([1, 2, 7, 120, 700]),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(INTEGER_DTYPES),
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32]),
    st.integers(0, 999),
)
def test_token_nll_any_ndim_dtype_and_strides(shape, vocab_size, dtype, id_dtype, mask_dtype, seed):
    torch.manual_seed(seed)
    ndim = len(shape) + 1
    order = torch.randperm(ndim).tolist()
    permuted = (4 * torch.randn(*shape, vocab_size)).to(dtype).permute(order).contiguous()
    logits = permuted.permute(np.argsort(order).tolist())
    target, mask = torch.randint(min(vocab_size, 127), shape), torch.rand(shape) < 0.7
    nll = token_nll(logits, target.to(id_dtype), mask=mask.to(mask_dtype))
    assert nll.dtype == torch.promote_types(dtype, torch.float32)
    np.testing.assert_allclose(
        nll, compute_reference_nll(logits, target.masked_fill(~mask, -100)), rtol=1e-5, atol=1e-14
    )


def make_outlier_batch():
    logits = torch.zeros(100, 2)
    logits[0, 1] = 200
    return logits, torch.zeros(100).long()


@pytest.mark.parametrize(
    ("make_batch", "expected"),
    [
        (lambda: (torch.zeros(4, 4), torch.tensor([-100, -100, -100, 1])), 4),
        (lambda: (torch.tensor([[0, 20]]).half(), torch.tensor([0])), 1 + math.exp(20)),
        (lambda: (torch.zeros(1, 50257).bfloat16(), torch.tensor([0])), 50257),
        (make_outlier_batch, math.exp((200 + 99 * math.log(2)) / 100)),
        (lambda: (torch.zeros(512, 1024, 12), torch.zeros(512, 1024).long()), 12),
        (lambda: (torch.tensor([[0, 1000.0]]), torch.tensor([0])), math.inf),
        (lambda: (torch.tensor([[0, 0, -math.inf]]), torch.tensor([0])), 2),
        (lambda: (torch.zeros(1, 256), torch.tensor([156], dtype=torch.uint8)), 256),
        (lambda: (torch.zeros(0, 5), torch.zeros(0).long()), math.nan),
    ],
)
def test_perplexity_known_values(make_batch, expected):
    assert perplexity(*make_batch()).item() == approx(expected)


def test_cross_entropy_finite_for_large_logit_gap():
    assert cross_entropy(torch.tensor([[0, 1000.0]]), torch.tensor([0])).item() == approx(1000)


def test_perplexity_ignore_index():
    logits, target = torch.randn(6, 5), torch.tensor([0, 1, 2, 0, 4, 3])
    assert perplexity(logits, target, 0).item() == approx(
        compute_reference_ppl(logits, target.masked_fill(target == 0, -100))
    )
    with pytest.raises(ValueError, match="-100"):
        perplexity(logits, torch.full((6,), -100), None)


def test_token_nll_shift_with_left_and_right_padding():
    logits, target = torch.randn(2, 5, 9), torch.randint(9, (2, 5))
    attention_mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    expected = compute_reference_nll(logits[:, :-1], target[:, 1:]) * [[0, 0, 1, 1], [1, 1, 0, 0]]
    np.testing.assert_allclose(
        token_nll(logits, target, shift=True, attention_mask=attention_mask), expected, rtol=1e-6
    )
    expected_with_target_mask = compute_reference_nll(logits[:, :-1], target[:, 1:]) * attention_mask[:, 1:].numpy()
    for mask in (attention_mask, attention_mask[:, 1:]):
        np.testing.assert_allclose(
            token_nll(logits, target, shift=True, mask=mask), expected_with_target_mask, rtol=1e-6
        )


def test_cross_entropy_sequence_average_skips_empty_sequences():
    logits, target = torch.randn(3, 4, 9), torch.randint(9, (3, 4))
    target[0, 1:], target[2] = -100, -100
    expected = (compute_reference_ce(logits[0], target[0]) + compute_reference_ce(logits[1], target[1])) / 2
    assert cross_entropy(logits, target, average="sequence", unit="bits").item() == approx(expected / math.log(2))


@pytest.mark.parametrize("vocab_size", [7, 900, 40000])
def test_perplexity_gradient_ignores_unscored_nan(vocab_size):
    logits, target = torch.randn(2, 4, vocab_size, requires_grad=True), torch.randint(vocab_size, (2, 4))
    target[0, 2] = -100
    (expected,) = torch.autograd.grad(F.cross_entropy(logits.transpose(1, 2), target).exp(), logits)
    logits.data[0, 2] = math.nan
    (gradient,) = torch.autograd.grad(perplexity(logits, target), logits)
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-6)


def test_functions_first_and_second_derivatives():
    logits = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    target, target_probs = torch.tensor([1, -100, 4]), torch.rand(3, 5).double().softmax(-1)
    for function in (lambda x: perplexity(x, target), lambda x: cross_entropy(x, target_probs), entropy):
        assert torch.autograd.gradcheck(function, logits)
        assert torch.autograd.gradgradcheck(function, logits)


def test_perplexity_matches_torchmetrics():
    logits, target = torch.randn(2, 6, 9), torch.randint(9, (2, 6))
    for ignore_index in (None, 3):
        expected = torchmetrics_perplexity(logits, target, ignore_index).item()
        assert perplexity(preds=logits, target=target, ignore_index=ignore_index).item() == approx(expected)


def test_perplexity_compiled_returns_nan_for_invalid_target():
    logits, target = torch.randn(2, 6, 9, requires_grad=True), torch.randint(9, (2, 6))
    compiled = torch.compile(perplexity, fullgraph=True, backend="aot_eager")
    value = compiled(logits, target)
    assert value.item() == approx(compute_reference_ppl(logits, target))
    torch.testing.assert_close(*(torch.autograd.grad(v, logits) for v in (value, perplexity(logits, target))))
    assert compiled(logits, target + 9).isnan()


def test_functions_known_distributions():
    target_probs, predicted_probs = torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.25, 0.25, 0.5])
    assert entropy(target_probs.log(), unit="bits").item() == approx(1.5)
    assert cross_entropy(predicted_probs.log(), target_probs, unit="bits").item() == approx(1.75)
    assert perplexity(predicted_probs.log(), target_probs).item() == approx(2**1.75)
    one_hot = torch.tensor([1.0, 0.0])
    assert entropy(one_hot.log()).item() == cross_entropy(one_hot.log(), one_hot).item() == 0
    assert cross_entropy(one_hot.flip(0).log(), one_hot).item() == math.inf


@given(st.sampled_from([2, 50, 70000]), st.sampled_from(FLOAT_DTYPES), st.floats(0, 8), st.integers(0, 999))
def test_cross_entropy_bounded_below_by_entropy(vocab_size, dtype, logit_scale, seed):
    torch.manual_seed(seed)
    target_logits, model_logits = (logit_scale * torch.randn(2, 3, vocab_size)).to(dtype)
    target_probs = target_logits.double().softmax(-1)
    entropy_value = entropy(target_logits).item()
    assert entropy_value == approx(-(target_probs * target_logits.double().log_softmax(-1)).sum(-1).mean().item())
    assert cross_entropy(target_logits, target_probs).item() == approx(entropy_value)
    cross_entropy_value = cross_entropy(model_logits, target_probs).item()
    assert cross_entropy_value == approx(F.cross_entropy(model_logits.double(), target_probs).item())
    assert cross_entropy_value >= entropy_value * (1 - 1e-5)


def test_soft_targets_with_shift_mask_and_nan():
    logits, target_probs = torch.randn(2, 3, 5), torch.randn(2, 3, 5).softmax(-1)
    expected = F.cross_entropy(logits[0, :-1].double(), target_probs[0, 1:].double()).item()
    mask = torch.tensor([[1, 1, 1], [0, 0, 0]])
    logits[1], target_probs[1] = math.nan, 0
    logits.requires_grad_()
    value = cross_entropy(logits, target_probs, shift=True, mask=mask)
    assert value.item() == approx(expected)
    assert entropy(logits, mask).item() == approx(entropy(logits[0]).item())
    assert torch.autograd.grad(value + entropy(logits, mask), logits)[0].isfinite().all()
    assert entropy(logits).isnan()
    assert cross_entropy(logits[1], target_probs[0]).isnan()


def test_perplexity_rejects_probabilities():
    with pytest.raises(ValueError, match="looks like probabilities"):
        perplexity(torch.randn(4, 9).softmax(-1), torch.zeros(4).long())


FUNCTIONS_AND_REFERENCES = {
    "ids": (cross_entropy, lambda z, y: F.cross_entropy(z.flatten(0, -2), y.flatten())),
    "perplexity": (perplexity, lambda z, y: F.cross_entropy(z.flatten(0, -2), y.flatten()).exp()),
    "probabilities": (cross_entropy, lambda z, p: -(p * z.log_softmax(-1)).sum(-1).mean()),
    "entropy": (lambda z, y: entropy(z), lambda z, y: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()),
}


def make_jvp_function(function):
    def compute_jvp(logits, target):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(logits, logits.flip(0)), target)).tangent

    return compute_jvp


@pytest.mark.parametrize("vocab_size", [7, 20_000])
@pytest.mark.parametrize("name", FUNCTIONS_AND_REFERENCES)
@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.vmap, lambda function: torch.vmap(torch.func.grad(function)), make_jvp_function],
    ids=["grad", "vmap", "per_sample_grad", "forward_ad"],
)
def test_functions_under_func_transforms(transform, name, vocab_size):
    logits, target = torch.randn(3, 4, vocab_size), torch.randint(vocab_size, (3, 4))
    target[0, 1] = -100
    target = torch.randn_like(logits).softmax(-1) if name == "probabilities" else target
    function, reference = map(transform, FUNCTIONS_AND_REFERENCES[name])
    expected = reference(logits.double(), target).float()
    torch.testing.assert_close(function(logits, target), expected, rtol=1e-5, atol=1e-6 * expected.abs().max().item())


def test_perplexity_of_constants_under_func_transform():
    logits, target = torch.zeros(3, 8), torch.tensor([1, 2, 3])
    assert torch.func.grad(lambda scale: scale * perplexity(logits, target))(torch.ones(())).item() == approx(8)


def test_perplexity_vmap_isolates_invalid_target():
    values = torch.vmap(perplexity, (None, 0))(torch.zeros(2, 8), torch.tensor([[1, 2], [3, 8]]))
    assert values.tolist() == approx([8, math.nan])
