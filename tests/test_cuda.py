"""Tests that need a CUDA device."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ppl_metrics import Perplexity, PerplexityCallback, functional
from ppl_metrics.scoring import reference
from tests.support import kernel_cases
from tests.support.helpers import approx, compute_reference_nll, compute_reference_ppl
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_tokens,
    return_logits,
    run_fit,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ALL_OPTIONS = {"token_bytes": range(11), "group_by": 2, "interval": 0.95, "by_position": True, "worst": 3}
ALL_OPTIONS |= {"accuracy": True, "entropy": True}
DATA = (*make_tokens(12), torch.arange(12) % 2)


def make_cuda_batch(vocab_size=1000):
    return torch.randn(4, 16, vocab_size, device="cuda"), torch.randint(vocab_size, (4, 16), device="cuda")


@contextlib.contextmanager
def forbid_cuda_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_cuda_kernels_match_reference(dtype):
    from ppl_metrics.scoring import cuda

    for kernel in (cuda, reference):
        kernel_cases.check_kernel(kernel.reduce_rows, dtype, "cuda", rtol=1e-5)
    kernel_cases.check_gradients(cuda, dtype, "cuda")


def test_cuda_kernel_with_offsets_beyond_int32():
    logits = (
        torch.empty(2**31 + 2**17, dtype=torch.bfloat16, device="cuda").as_strided((2, 2**17), (2**31, 1)).normal_()
    )
    target = torch.tensor([5, 7], device="cuda")
    assert functional.token_nll(logits, target).tolist() == approx(compute_reference_nll(logits, target).tolist())


def test_cuda_update_does_not_sync_and_compute_raises():
    logits, target = torch.randn(4, 9, 50257, device="cuda"), torch.randint(50257, (4, 9), device="cuda")
    metric = Perplexity(shift=True).cuda()
    metric.update(logits, target)
    with forbid_cuda_sync():
        metric.update(logits, target)
        metric.update(logits, target + 50257)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        metric.compute()
    assert metric.compute().item() == approx(compute_reference_ppl(logits[:, :-1], target[:, 1:]))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize("step", [compute_mean_loss, return_logits])
def test_cuda_callback_matches_reference(step, precision):
    trainer = run_fit(
        Bigram(step),
        DATA,
        PerplexityCallback(**ALL_OPTIONS),
        accelerator="cuda",
        devices=1,
        precision=precision,
    )
    assert_logged(trainer, compute_expected_metrics("train", *DATA[:2]), compute_expected_metrics("val", *DATA[:2]))


def test_cuda_sums_match_reference():
    kernel_cases.check_sums("cuda")
    kernel_cases.check_error_counts("cuda")


def test_cuda_forward_is_deterministic_and_differentiable():
    logits, target = make_cuda_batch(50257)
    metric = Perplexity().cuda()
    values = [metric(logits.requires_grad_(), target) for _ in range(3)]
    assert values[0] == values[1] == values[2]
    assert (metric.compute().item(), metric.count.item()) == (approx(compute_reference_ppl(logits, target)), 192)
    expected = F.cross_entropy(logits.double().mT, target).exp()
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (values[0], expected)))


@pytest.mark.parametrize("mode", ["whole rows", "slices", "autocast"])
def test_cuda_linear_matches_full_logits(mode, monkeypatch):
    monkeypatch.setattr("ppl_metrics.scoring.linear.ACCELERATOR_TILE_BYTES", 1 << (22 if mode == "whole rows" else 20))
    # Small integers make every product exact, whatever the order of summation.
    hidden, weight, bias = (torch.randint(-2, 3, shape).cuda().float() for shape in [(3, 500, 16), (3001, 16), (3001,)])
    if mode != "autocast":
        hidden, weight, bias = hidden.bfloat16(), weight.bfloat16(), bias.bfloat16()
    target = torch.randint(3001, (3, 500), device="cuda")
    target[1, 100:] = -100
    with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
        nll = functional.linear_token_nll(hidden, weight, target, bias, shift=True)
    expected = compute_reference_nll(F.linear(hidden, weight, bias)[:, :-1], target[:, 1:])
    np.testing.assert_allclose(nll.cpu(), expected, rtol=1e-5)


def test_cuda_update_rejects_probabilities():
    logits, target = make_cuda_batch()
    metric = Perplexity().cuda()
    for _ in range(2):
        with pytest.raises(ValueError, match="looks like probabilities"):
            metric.update(logits.softmax(-1), target)
    assert metric.count == 0


def test_cuda_update_raises_during_graph_capture():
    logits, target = make_cuda_batch()
    metric = Perplexity().cuda()
    metric.update(logits, target)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="capture of a CUDA graph"):
        metric.update(logits + 1, target)
    assert metric.compute().item() == approx(compute_reference_ppl(logits, target))


def test_cuda_metric_that_was_never_moved_syncs_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        logits, target = make_cuda_batch()
        for inputs in ((logits, target), (logits.cpu(), target.cpu())):
            metric = Perplexity()
            metric.update(*inputs)
            assert metric.compute().item() == approx(compute_reference_ppl(logits, target))
    finally:
        dist.destroy_process_group()
