"""The reference implementation of the row reduction and its gradient, for any device, dtype and layout.

Every kernel takes the same arguments:

    logits         [..., vocab_size]
    target         ids [...], distributions [..., vocab_size], or None for the entropy alone
    scored         [...]. A row that is not scored gives zeros, whatever its values
    logit_metrics  may contain "accuracy" and "entropy"

The compiled kernels are verified against `reduce_rows`. It works in place on a buffer, which two callers cannot use.
They have `score_rows_fusable` and `score_with_autograd`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_metrics.utilities import checks

CPU_CHUNK = 1 << 19  # logits per chunk, so that the buffer stays in the cache
ACCELERATOR_CHUNK = 3 << 24  # 192 MB of float32; chunks are large because each costs four launches


class RowScores(NamedTuple):
    """The per-row results of one pass over the logits. Outputs that were not requested are None."""

    nll: Tensor  # the target's NLL, or the entropy if there is no target
    correct: Tensor | None = None  # 1 if the target is the row's `argmax`
    entropy: Tensor | None = None
    mass: Tensor | None = None  # the sum of a target distribution, or NaN if an entry is negative
    # The log-probabilities are (logits - logit_offset) - log_sum.
    logit_offset: Tensor | None = None
    log_sum: Tensor | None = None

    @property
    def normalizer(self) -> tuple[Tensor, Tensor]:
        """`logit_offset` and `log_sum`, which must be present."""
        assert self.logit_offset is not None
        assert self.log_sum is not None
        return self.logit_offset, self.log_sum


def get_result_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def reduce_rows(logits: Tensor, target: Tensor | None, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    """Reduce each row relative to its maximum. The only large temporary is one chunk's buffer."""
    if logits.ndim > 2 and logits.is_contiguous():  # flat rows make fewer chunks
        flat_target = None if target is None else target.flatten(0, scored.ndim - 1)
        flat = reduce_rows(logits.flatten(0, -2), flat_target, scored.flatten(), logit_metrics)
        return RowScores._make(None if column is None else column.view(scored.shape) for column in flat)

    dtype = get_result_dtype(logits)
    logit_offset, argmax = logits.max(-1, keepdim=True)  # [..., 1]
    logit_offset = logit_offset.to(dtype)
    distributions = None
    if target is not None and target.is_floating_point():
        distributions = target
    # Sums over a row of exp(diff), -exp(diff) * diff and probability * diff, where diff = logit - logit_offset.
    other_sum, entropy_sum, cross_sum = logit_offset.new_empty((3, *scored.shape))

    limit = CPU_CHUNK if logits.is_cpu else ACCELERATOR_CHUNK
    buffer = logit_offset.new_empty(min(logits.numel(), max(limit, logits.shape[-1])))
    for rows in iterate_row_chunks(logits.shape, limit):
        chunk = logits[rows]
        diffs = torch.sub(chunk, logit_offset[rows], out=buffer[: chunk.numel()].view(chunk.shape))
        if distributions is not None:
            cross_sum[rows] = (distributions[rows] * diffs).nansum(-1)  # so that 0 log 0 = 0
        # The maximum contributes exactly 1. Excluding it keeps a tiny NLL from rounding to 0.
        weights = diffs.exp_().scatter_(-1, argmax[rows], 0.0)
        torch.sum(weights, dim=-1, out=other_sum[rows])
        if "entropy" in logit_metrics:
            torch.sum(torch.special.entr(weights, out=weights), dim=-1, out=entropy_sum[rows])

    logit_offset = logit_offset.squeeze(-1)
    log_sum = other_sum.log1p() + (logit_offset - logit_offset)  # NaN if the largest logit is not finite
    scores = RowScores(log_sum, logit_offset=logit_offset, log_sum=log_sum)
    if "entropy" in logit_metrics:
        entropy = (log_sum + entropy_sum / (1 + other_sum)).where(scored, 0.0)
        scores = scores._replace(nll=entropy, entropy=entropy)
    if target is None:
        return scores
    if distributions is not None:
        mass = distributions.sum(-1, dtype=dtype)
        nll = (mass * log_sum - cross_sum).where(scored, 0.0)
        return scores._replace(nll=nll, mass=mass.masked_fill(distributions.amin(-1) < 0, torch.nan))

    target_logit = logits.gather(-1, target.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)).squeeze(-1)
    scores = scores._replace(nll=(log_sum + (logit_offset - target_logit)).where(scored, 0.0))
    if "accuracy" in logit_metrics:
        scores = scores._replace(correct=((argmax.squeeze(-1) == target) & scored).to(dtype))
    return scores


def iterate_row_chunks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that split [..., vocab_size] into chunks of whole rows, about `limit` logits each.

    The leading axes are not flattened first, which would copy a strided view.
    """
    size = math.prod(shape)
    if len(shape) == 1 or size <= limit:
        yield ()
        return
    step = limit * shape[0] // size  # along the first axis
    if step > 0:
        for start in range(0, shape[0], step):
            yield (slice(start, start + step),)
    else:
        for index in range(shape[0]):
            for inner in iterate_row_chunks(shape[1:], limit):
                yield (index, *inner)


def score_rows_fusable(logits: Tensor, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    """Score with operations that torch.compile fuses with the model's own loss.

    An opaque kernel would force the compiler to materialize logits that it otherwise never stores.
    """
    dtype = get_result_dtype(logits)
    logit_offset = logits.amax(-1, keepdim=True).to(dtype)  # [..., 1]
    exp_sum = (logits.to(dtype) - logit_offset).exp().sum(-1)
    log_sum = exp_sum.log()
    # Gather from `logits` and not from their differences, because the source of a gather is materialized.
    target_logit = logits.gather(-1, (ids * scored).unsqueeze(-1))
    nll = log_sum + (logit_offset - target_logit).squeeze(-1)

    correct = entropy = None
    if "accuracy" in logit_metrics:
        correct = (logits.argmax(-1) == ids).to(dtype).where(scored, 0.0)
    if "entropy" in logit_metrics:
        # The differences are recomputed, because Inductor may materialize a value that two reductions share.
        diffs = (logits.to(dtype) - logit_offset).clamp(min=-1e4)  # so that 0 log 0 = 0
        mean_diff = (diffs.exp() * diffs).sum(-1) / exp_sum
        entropy = (log_sum - mean_diff).where(scored, 0.0)
    return RowScores(nll.where(scored, 0.0), correct, entropy, logit_offset=logit_offset.squeeze(-1), log_sum=log_sum)


def score_with_autograd(logits: Tensor, target: Tensor | None, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Return `nll` and `mass` from standard operations, which `torch.func` supports. This copies the logits."""
    compute_dtype = torch.float64 if checks.supports_float64(logits.device) else torch.float32
    log_probs = logits.where(scored.unsqueeze(-1), 0.0).log_softmax(-1, dtype=compute_dtype)
    if target is not None and not target.is_floating_point():
        nll = mass = -log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    else:
        weights = log_probs.exp() if target is None else target.where(scored.unsqueeze(-1), 0.0).to(compute_dtype)
        has_zero_probability = (weights == 0) & log_probs.isinf()
        nll = -(weights * log_probs.masked_fill(has_zero_probability, 0.0)).sum(-1)  # so that 0 log 0 = 0
        mass = weights.sum(-1).masked_fill(weights.amin(-1) < 0, torch.nan)
    return nll.where(scored, 0.0).to(get_result_dtype(logits)), mass


def compute_gradients(
    logits: Tensor, target: Tensor | None, scored: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the differentiable gradients of `nll` with respect to `logits` and a soft `target`."""
    dtype = get_result_dtype(logits)
    scored = scored.unsqueeze(-1)  # [..., 1]
    grad_output = grad_output.unsqueeze(-1)
    if target is not None and not target.is_floating_point():
        gradient = logits.softmax(-1, dtype=dtype) * grad_output
        gradient.scatter_add_(-1, target.unsqueeze(-1), -grad_output)
        return gradient.masked_fill_(~scored, 0.0).to(logits.dtype), None

    log_probs = logits.where(scored, 0.0).log_softmax(-1, dtype=dtype).clamp(min=-1e30)
    probs = log_probs.exp()
    grad_output = grad_output * scored
    if target is None:
        mean_log_prob = (probs * log_probs).sum(-1, keepdim=True)
        return (grad_output * probs * (mean_log_prob - log_probs)).to(logits.dtype), None

    mass = target.sum(-1, keepdim=True, dtype=dtype)
    logits_gradient = (grad_output * (mass * probs - target).where(scored, 0.0)).to(logits.dtype)
    if not target.requires_grad:
        return logits_gradient, None
    return logits_gradient, (-grad_output * log_probs).to(target.dtype)
