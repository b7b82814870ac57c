"""Test cases shared by all kernels. Run as a script, it checks the Triton kernel in the interpreter."""

import itertools
import math
from unittest import mock

import numpy as np
import torch

from ppl_metrics.scoring import dispatch, sum_token_nll
from ppl_metrics.utilities.checks import TokenSelection
from tests.support.helpers import compute_reference_nll

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_VOCAB_SIZES = {}  # by dtype


def generate_cases(dtype, device="cpu"):
    cases = _generate_all_cases(dtype, device)
    return (case for case in cases if case[1].shape[-1] <= MAX_VOCAB_SIZES.get(dtype, math.inf))


def _generate_all_cases(dtype, device):
    generator = torch.Generator().manual_seed(1)

    def make_logits(*shape):
        return (3 * torch.randn(shape, generator=generator)).to(device, dtype)

    def add_target(logits):
        target = torch.randint(logits.shape[-1], logits.shape[:-1], generator=generator)
        target[0, 0] = -100
        target[0, 1], target[1, 0] = 0, logits.shape[-1] - 1
        return logits, target.to(device)

    for vocab_size in (1, 2, 15, 16, 17, 256, 1000, 4096, 8193, 50257):
        yield f"width {vocab_size}", *add_target(make_logits(2, 3, vocab_size))
    yield "shifted", *add_target(make_logits(2, 4, 301)[:, :-1])
    yield "time-major", *add_target(make_logits(3, 2, 301).transpose(0, 1))
    yield "part of a padded vocabulary", *add_target(make_logits(2, 3, 5000)[..., 3:4500])
    yield "expanded", *add_target(make_logits(1, 1, 77).expand(2, 3, 77))
    yield "far from zero", *add_target(make_logits(2, 3, 500) + 10000)
    yield "flat", *add_target(make_logits(2, 2, 262144) * 0)

    for vocab_size in (40, 9000):
        logits, target = make_logits(1, 13, vocab_size), torch.full((1, 13), vocab_size - 3, device=device)
        row = logits[0]
        row[0, 5] = 1000
        row[1, -3] = 1000
        row[2, -3] = 26  # confident: a loss near zero keeps its relative accuracy
        row[3, : vocab_size - 10] = -math.inf
        row[4, -3] = -math.inf
        row[5] = -math.inf
        row[6, 7] = math.nan
        row[7, -1] = math.nan
        row[8, -3] = math.nan
        row[9, 2] = math.inf
        row[10, -3] = math.inf
        row[11], target[0, 11] = math.nan, -100
        row[12], row[12, -3] = 0, -87.5  # no term overflows, but their sum does
        yield f"extremes in width {vocab_size}", logits, target


def check_kernel(kernel, dtype, device="cpu", rtol=2e-6):
    """`kernel` has the arguments of `reduce_rows`."""
    for name, logits, target in generate_cases(dtype, device):
        original, scored, ids = logits.clone(), target != -100, target.clamp(min=0)
        log_probs = logits.cpu().double().log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(-1).where(scored.cpu(), 0)
        soft = (
            (logits.flip(0).nan_to_num(0, 0, 0).float() / 2)
            .softmax(-1)
            .to(torch.float32 if dtype == torch.float16 else dtype)
        )
        soft = soft.masked_fill(logits == -math.inf, 0)
        soft_nll = -(soft.cpu().double() * log_probs.clamp(min=-1e30)).sum(-1).where(scored.cpu(), 0)
        all_outputs = kernel(logits, ids, scored, ("accuracy", "entropy"))
        for actual, expected, tolerance in (
            (kernel(logits, ids, scored, ()).nll, compute_reference_nll(logits, target), rtol),
            (all_outputs.nll, compute_reference_nll(logits, target), rtol),
            (all_outputs.entropy, entropy, 1e-5),
            (kernel(logits, None, scored, ("entropy",)).nll, entropy, 1e-5),
            (kernel(logits, soft, scored, ()).nll, soft_nll, 1e-5),
        ):
            assert actual.dtype == torch.promote_types(dtype, torch.float32)
            np.testing.assert_allclose(actual.cpu(), expected, rtol=tolerance, atol=1e-14, err_msg=name)
        has_no_nan = ~logits.isnan().any(-1)
        for candidate in (logits.argmax(-1), logits.shape[-1] - 1 - logits.flip(-1).argmax(-1), ids):
            correct = kernel(logits, candidate, scored, ("accuracy", "entropy")).correct
            assert torch.equal(correct.bool()[has_no_nan], ((logits.argmax(-1) == candidate) & scored)[has_no_nan]), (
                name
            )
        torch.testing.assert_close(logits, original, rtol=0, atol=0, equal_nan=True)


def check_gradients(kernel, dtype, device="cpu"):
    for name, logits, target in generate_cases(dtype, device):
        scored = (target != -100) & logits.isfinite().all(-1) if name.startswith("extremes") else target != -100
        soft, grad_output = (
            logits.nan_to_num(0, 0, 0).flip(-1).float().softmax(-1),
            torch.linspace(-1, 2, target.numel(), device=device).view_as(target),
        )
        for kernel_target in (target.clamp(min=0), None, soft):
            double_logits = logits.double().where(scored[..., None], 0).requires_grad_()
            log_probs = double_logits.log_softmax(-1)
            weights = (
                log_probs.exp()
                if kernel_target is None
                else kernel_target
                if kernel_target is soft
                else torch.nn.functional.one_hot(kernel_target, logits.shape[-1])
            )
            (-(weights * log_probs).sum(-1) * grad_output * scored).sum().backward()
            scores = kernel.reduce_rows(logits, kernel_target, scored, ("entropy",) * (kernel_target is None))
            actual = dispatch.compute_kernel_gradient(kernel, logits, kernel_target, scored, scores, grad_output)
            torch.testing.assert_close(
                actual.double(),
                double_logits.grad,
                rtol=max(2e-5, torch.finfo(dtype).eps),
                atol=1e-6,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def check_sums(device="cpu", requires_grad=True):
    """Check the selection and totals of `sum_token_nll`, and their gradient if `requires_grad`."""
    generator = torch.Generator().manual_seed(2)
    for shape, shift, has_masks in itertools.product([(3, 70, 65), (9, 4000), (2, 2, 5, 256)], *[(False, True)] * 2):
        logits = torch.randn(shape, generator=generator).to(device).requires_grad_(requires_grad)
        ids = torch.randint(shape[-1], (*shape[:-2], shape[-2] + 1), generator=generator).to(device)[..., 1:]
        ids[..., 2] = 7
        masks = (torch.rand(2, *ids.shape, generator=generator) < 0.8).to(device)
        mask, attention_mask = (masks[0], masks[1].long()) if has_masks else (None, None)

        is_scored = (ids != 7) & (masks.all(0) | (not has_masks))
        predictions, targets = logits.double(), ids
        if shift:
            is_scored = is_scored[..., 1:] & (masks[1][..., :-1] | (not has_masks))
            predictions, targets = predictions[..., :-1, :], ids[..., 1:]
        nll = -predictions.log_softmax(-1).gather(-1, targets[..., None])[..., 0][is_scored]
        expected = torch.stack([nll.sum(), is_scored.sum(), nll.new_zeros(()), nll.mean()])
        totals = sum_token_nll(logits, TokenSelection(ids, mask, attention_mask, 7, shift))
        torch.testing.assert_close(totals, expected, rtol=1e-6, atol=0)
        if requires_grad:
            gradients = [torch.autograd.grad(0.1 * values[0] + values[3], logits) for values in (totals, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


def make_invalid_selections(ids):
    ones = torch.ones_like(ids)
    inputs = (ids + 2**32, None, None), (ids - 256, None, None), (ids, ones * 0.5, None), (ids, ones, 2 * ones)
    return [TokenSelection(*tensors, None, False) for tensors in inputs]


def check_error_counts(device="cpu"):
    """Check that an accelerator kernel counts an invalid batch, and ignores the ids that a mask excludes."""
    logits = torch.randn(2, 2, 5, 256, device=device, requires_grad=True)
    ids = torch.randint(256, (2, 2, 6), device=device)[..., 1:]
    for selection in make_invalid_selections(ids):
        totals = sum_token_nll(logits, selection)
        assert totals[:3].tolist() == [0, 0, 1]
        assert totals[3].isnan()
        assert not torch.autograd.grad(totals[0], logits)[0].any()
    assert sum_token_nll(logits, TokenSelection(ids - 256, 0 * ids, None, None, False))[:3].tolist() == [0, 0, 0]


if __name__ == "__main__":
    from ppl_metrics.scoring import cuda

    # The interpreter is slow, so only bfloat16 takes the larger cases.
    MAX_VOCAB_SIZES.update({torch.bfloat16: 9000, torch.float32: 40, torch.float16: 16})
    for kernel_dtype in DTYPES:
        check_kernel(cuda.reduce_rows, kernel_dtype)
        check_gradients(cuda, kernel_dtype)
    wide_logits, wide_target = torch.randn(1, 3, 50257).bfloat16(), torch.tensor([[0, 30000, 50256]])
    wide_nll = cuda.reduce_rows(wide_logits, wide_target, wide_target >= 0, ()).nll
    np.testing.assert_allclose(wide_nll, compute_reference_nll(wide_logits, wide_target), rtol=2e-6)
    with mock.patch.object(dispatch, "get_sum_kernel", return_value=cuda):
        check_sums()
        check_error_counts()
