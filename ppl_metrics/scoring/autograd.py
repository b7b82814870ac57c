"""Differentiable row scores. `logits` is [..., vocab_size]; `ids`, `scored` and the results are [...]."""

from types import ModuleType
from typing import Any, override

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap
from torch.overrides import handle_torch_function, has_torch_function

from ppl_metrics.scoring import dispatch, reference, sharded
from ppl_metrics.scoring.reference import RowScores
from ppl_metrics.utilities import checks
from ppl_metrics.utilities.checks import TokenSelection


def token_nll(logits: Tensor, ids: Tensor, scored: Tensor) -> Tensor:
    """Return -log_softmax(logits)[ids] where `scored`, else 0. Every id must be in range, scored or not."""
    if has_torch_function((logits,)):
        nll: Tensor = handle_torch_function(token_nll, (logits,), logits, ids, scored)
        return nll
    return _score_with_gradient(logits, ids, scored)[0]


def sum_token_nll(logits: Tensor, selection: TokenSelection) -> Tensor | None:
    """Return [NLL sum, token count, error count, mean NLL] in float64, or None if no kernel takes these inputs.

    An invalid id or mask value raises on a CPU. Elsewhere it makes the error count 1 and both sums 0. All shapes must
    be validated already.
    """
    ids, mask, attention_mask, ignore_index, shift = selection
    tensors = [tensor for tensor in (logits, ids, mask, attention_mask) if tensor is not None]
    if torch.compiler.is_compiling() or has_torch_function(tensors) or any(map(_is_transformed, tensors)):
        return None
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    kernel = dispatch.get_sum_kernel(logits, ids, needs_gradient)
    if kernel is None or len({tensor.device for tensor in tensors}) > 1:
        return None

    if logits.ndim != 3:
        logits = logits.view(-1, *logits.shape[-2:])
        ids = ids.reshape(logits.shape[:2])
        mask, attention_mask = (None if value is None else value.reshape(ids.shape) for value in (mask, attention_mask))
    selection = TokenSelection(ids, mask, attention_mask, None if ignore_index is None else int(ignore_index), shift)
    totals: Tensor = (
        _SumFunction.apply(logits, selection, kernel) if needs_gradient else kernel.sum_nll(logits, selection)
    )
    return totals


def entropy(logits: Tensor, scored: Tensor) -> Tensor:
    return _score_with_gradient(logits, None, scored)[0]


def soft_target_nll(logits: Tensor, probabilities: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Return the expected NLL under `probabilities`, and each row's sum of them (NaN if one is negative)."""
    return _score_with_gradient(logits, probabilities, scored)


def _score_with_gradient(logits: Tensor, target: Tensor | None, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Return the NLL or entropy, and the mass of a soft target. For other targets, the mass is a placeholder."""
    if checks.is_dtensor(logits):
        value = sharded.score_differentiable(logits, target, scored)
        return value, value
    if torch.compiler.is_compiling():
        value, mass = _score_rows_op(logits, target, scored)
        return value, mass
    if _is_transformed(logits) or _is_transformed(target) or _is_transformed(scored):
        return reference.score_with_autograd(logits, target, scored)

    requires_grad = logits.requires_grad or (target is not None and target.requires_grad)
    if requires_grad and torch.is_grad_enabled():
        value, mass = _RowScoresFunction.apply(logits, target, scored)
        return value, mass
    scores = _score(logits.detach() if requires_grad else logits, target, scored)
    return scores.nll, _get_mass(scores)


def _is_transformed(tensor: Tensor | None) -> bool:
    """Return whether `tensor` is wrapped by `torch.func` or has a tangent, which a kernel would ignore."""
    if tensor is None:
        return False
    if debug_unwrap(tensor) is not tensor:
        return True
    return tensor.is_floating_point() and unpack_dual(tensor).tangent is not None


def _score(logits: Tensor, target: Tensor | None, scored: Tensor) -> RowScores:
    return dispatch.score_rows(logits, target, scored, dispatch.get_default_logit_metrics(target))


def _get_mass(scores: RowScores) -> Tensor:
    return scores.nll if scores.mass is None else scores.mass


class _RowScoresFunction(torch.autograd.Function):
    """Saves only the inputs and the row scores, so nothing of the logits' size is allocated before backward."""

    @staticmethod
    @override
    def forward(ctx: Any, logits: Tensor, target: Tensor | None, scored: Tensor) -> tuple[Tensor, Tensor]:
        scores = _score(logits.detach(), None if target is None else target.detach(), scored)
        ctx.save_for_backward(logits, target, scored, *scores)
        # The results are copies, because the caller may change them in place.
        mass = _get_mass(scores).clone()
        ctx.mark_non_differentiable(mass)
        return scores.nll.clone(), mass

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        logits, target, scored, *saved_scores = ctx.saved_tensors
        return *_compute_gradients(logits, target, scored, RowScores(*saved_scores), grad_output), None


class _SumFunction(torch.autograd.Function):
    """Attaches a gradient to the totals of `sum_token_nll`."""

    @staticmethod
    @override
    def forward(ctx: Any, logits: Tensor, selection: TokenSelection, kernel: ModuleType) -> Any:
        totals, scores, status = kernel.sum_rows(logits, selection, needs_normalizer=True)
        ctx.save_for_backward(logits, status, *scores)
        ctx.token_count = totals.detach()[1]
        return totals

    @staticmethod
    @override
    def backward(ctx: Any, grad_totals: Tensor) -> tuple[Tensor, None, None]:
        logits, status, *saved_scores = ctx.saved_tensors
        grad_output = (grad_totals[0] + grad_totals[3] / ctx.token_count).float().expand(status.shape)
        scored = (status >= 0) & (ctx.token_count > 0)
        gradient, _ = _compute_gradients(
            logits, status.long().clamp_(min=0), scored, RowScores(*saved_scores), grad_output
        )
        return gradient, None, None


def _compute_gradients(
    logits: Tensor, target: Tensor | None, scored: Tensor, scores: RowScores, grad_output: Tensor
) -> tuple[Tensor, Tensor | None]:
    # Only the reference implementation differentiates the target, or supports double backward.
    needs_reference = (target is not None and target.requires_grad) or torch.is_grad_enabled()
    kernel = None if needs_reference else dispatch.get_gradient_kernel(logits, target)
    if kernel is None:
        return reference.compute_gradients(logits, target, scored, grad_output)
    return dispatch.compute_kernel_gradient(kernel, logits.detach(), target, scored, scores, grad_output), None


@torch.library.custom_op("ppl_metrics::score_rows", mutates_args=())
def _score_rows_op(logits: Tensor, target: Tensor | None, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Score as one opaque node, which `torch.compile` neither breaks the graph on nor fuses with the model."""
    scores = _score(logits, target, scored)
    return scores.nll.contiguous(), _get_mass(scores).clone(memory_format=torch.contiguous_format)


@_score_rows_op.register_fake
def _infer_op_outputs(logits: Tensor, target: Tensor | None, scored: Tensor) -> tuple[Tensor, Tensor]:
    nll = logits.new_empty(scored.shape, dtype=reference.get_result_dtype(logits))
    return nll, torch.empty_like(nll)


def _save_op_inputs(ctx: Any, inputs: tuple[Tensor | None, ...], output: object) -> None:
    ctx.save_for_backward(*inputs)


def _compute_op_gradients(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
    logits, target, scored = ctx.saved_tensors
    return *reference.compute_gradients(logits, target, scored, grad_output), None


_score_rows_op.register_autograd(_compute_op_gradients, setup_context=_save_op_inputs)
