"""Check a returned mapping against the step's own loss. One check covers every form, and `extract`.

The reference is the step's loss call, or its returned loss if no call was traced. The mapping may select fewer tokens
than the call, but none that the call ignores. Without either reference, only the batch can reveal a missing shift.

A batch is not always evidence: uniform logits match every shift, and a batch without padding matches every mask.
So the check repeats until one batch has had both distinct losses and ignored tokens.
"""

import contextlib
import enum
import math

import numpy as np
import torch
from torch import Tensor

from ppl_metrics.analysis.loss_selection import (
    LossCandidate,
    LossSelector,
    count_rows,
    find_id_tensors,
    is_16_bit,
    is_close_to_any,
)
from ppl_metrics.analysis.step_outputs import IGNORED_TOKENS_MESSAGE, ReturnedLosses
from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.token_batch import BoolArray, FloatArray, TokenBatch
from ppl_metrics.data.update_inputs import load_token_batch
from ppl_metrics.utilities import transfer
from ppl_metrics.utilities.exceptions import UnsupportedStepError

_MIN_NLL_SPREAD = 1e-3  # losses within this range come from uniform logits
_SAME_KERNEL_TOLERANCE = 2e-5  # relative to 1 + NLL, as are the next two
_FLOAT32_TOLERANCE = 2e-4
_16_BIT_TOLERANCE = 2e-2


class VerificationLevel(enum.IntEnum):
    """How much a batch that passed the check shows about later batches."""

    NONE = 0
    VALUES = 1  # it had distinct losses, so no alternative needs to be scored again
    COMPLETE = 2  # it also had ignored tokens, or there is no reference


def check_outputs(
    returned: ReturnedLosses,
    batch: TokenBatch,
    scored: BoolArray | None,
    selector: LossSelector | None,
    loss: Tensor | float | None,
    may_have_untraced_calls: bool,
    sub_batches: list[SubBatch],
) -> VerificationLevel:
    """Raise `UnsupportedStepError` unless the `scored` tokens of `batch` agree. `scored` is None for `mean_nll`."""
    nll = batch.nll if scored is None else batch.nll[scored]
    candidates = [] if selector is None else selector.apply_exclusions(is_before_first_accepted_step=True)
    call_nll = [candidate.losses.nll[candidate.losses.scored] for candidate in candidates]
    if not all(np.isfinite(values).all() for values in (nll, *call_nll)):
        return VerificationLevel.NONE
    loss = loss if isinstance(loss, Tensor) and loss.isfinite() and loss != 0 else None

    if scored is not None and not any(len(candidate.losses.nll) == len(scored) for candidate in candidates):
        _check_granularity(returned, len(scored), sub_batches)
    if selector is not None and candidates:
        is_complete = _check_against_calls(returned, batch, nll, selector, candidates)
        nll = call_nll[0] if scored is None else nll
    elif scored is None:
        return VerificationLevel.COMPLETE
    else:
        agrees = loss is not None and _is_reduction(loss, nll)
        is_complete = not (agrees and scored.all())
        if loss is not None and not agrees:
            _check_alternatives(returned, batch, scored, loss)
        if not agrees:
            _check_shift_against_ids(returned, batch, scored, sub_batches)
        if loss is not None and not agrees and may_have_untraced_calls and len(nll) and not returned.selects_tokens:
            raise UnsupportedStepError(
                f"Expected {returned.description} to agree with the step's loss, {loss.item():.6g}, but the mean NLL "
                f"is {nll.mean():.6g}. If the loss has other terms, also return the `mask` of the counted tokens."
            )
    if not len(nll) or np.ptp(nll) <= _MIN_NLL_SPREAD:
        return VerificationLevel.NONE
    return VerificationLevel.COMPLETE if is_complete else VerificationLevel.VALUES


# The loss call as the reference


def _check_against_calls(
    returned: ReturnedLosses,
    batch: TokenBatch,
    nll: FloatArray,
    selector: LossSelector,
    candidates: list[LossCandidate],
) -> bool:
    """Require a candidate that contains the returned tokens. Return whether that candidate ignores any target."""
    teachers = list(filter(selector.is_teacher_loss, selector.candidates))
    token_count = batch.token_count if returned.is_mean else len(nll)
    message = None
    for candidate in [*candidates, *teachers]:
        losses = candidate.losses
        tolerance = _get_tolerance(returned, candidate)
        is_comparable = not any(call.has_mean_only for call in candidate.calls)
        if is_comparable and not _contains(losses.nll[losses.scored], returned, nll, token_count, tolerance):
            continue
        counted = selector.find_counted_tokens(candidate)
        counted = losses.scored if counted is None else counted
        if not is_comparable:
            agrees = token_count <= int(counted.sum())
        elif returned.is_mean:
            # The mean over the call's tokens, with any other count, would misweight the batch.
            mean = losses.nll[counted].sum(dtype=np.float64) / max(1, int(counted.sum()))
            is_same_mean = math.isclose(nll[0], mean * token_count, rel_tol=1e-6)
            if is_same_mean and 0 < token_count != counted.sum() and np.ptp(losses.nll[counted]) > _MIN_NLL_SPREAD:
                message = f"Expected `tokens` to be {counted.sum():,}, as in the loss call, but got {token_count:,}."
                continue
            agrees = True
        elif returned.has_mask:
            # A mask may add tokens of weight 0, as in a policy gradient. An inverted mask selects only those.
            references = np.sort(losses.nll[counted])
            is_counted = is_close_to_any(nll, references, tolerance * (1 + nll))
            agrees = not (len(nll) and len(references)) or bool(is_counted.any())
        else:
            agrees = _contains(losses.nll[counted], returned, nll, token_count, tolerance)
        if agrees:
            return not counted.all()
        message = IGNORED_TOKENS_MESSAGE

    max_token_count = max(int(candidate.losses.scored.sum()) for candidate in candidates)
    # In a mixture or a factorized softmax, the NLL is a function of the calls' results, and equals none of them.
    may_be_derived = message is None and not returned.has_logits and token_count <= max_token_count
    if may_be_derived and (len(candidates) > 1 or selector.find_counted_tokens(candidates[0]) is None):
        return True
    raise UnsupportedStepError(message or _explain_mismatch(returned, token_count, candidates, max_token_count))


def _contains(references: FloatArray, returned: ReturnedLosses, nll: FloatArray, count: int, tolerance: float) -> bool:
    """Return whether some `count` of the `references` match `nll`, which for `mean_nll` holds only their sum."""
    if count > len(references):
        return False
    references = np.sort(references).astype(np.float64)
    if returned.is_mean:
        margin = tolerance * (count + nll[0])
        return bool(references[:count].sum() - margin <= nll[0] <= references[len(references) - count :].sum() + margin)
    nll = np.sort(nll)
    margins = tolerance * (1 + nll)
    # Match each value to the smallest reference within its margin that no smaller value has taken.
    ranks = np.arange(count)
    indices = np.maximum.accumulate(np.searchsorted(references, nll - margins) - ranks) + ranks
    return bool((np.append(references, np.inf).take(indices, mode="clip") <= nll + margins).all())


def _get_tolerance(returned: ReturnedLosses, candidate: LossCandidate) -> float:
    call = candidate.calls[0]
    if call.verification is not None or call.function == "F.linear_cross_entropy":
        return _16_BIT_TOLERANCE  # logits that were recomputed from a head may be rounded differently
    if returned.has_logits:
        return _SAME_KERNEL_TOLERANCE
    values = returned.losses.tensors["mean_nll" if returned.is_mean else "nll"]
    return _16_BIT_TOLERANCE if is_16_bit(transfer.to_numpy(values).ravel()) else _FLOAT32_TOLERANCE


def _explain_mismatch(
    returned: ReturnedLosses, token_count: int, candidates: list[LossCandidate], max_token_count: int
) -> str:
    for message, other_nll in _load_alternatives(returned):
        for candidate in candidates:
            references = candidate.losses.nll[candidate.losses.scored]
            if _contains(references, returned, other_nll, len(other_nll), _get_tolerance(returned, candidate)):
                return message
    if token_count > max_token_count:
        return IGNORED_TOKENS_MESSAGE
    call = candidates[0].calls[0]
    return (
        f"Expected {returned.description} to agree with the step's loss call, {call.function} at {call.call_site}, but "
        "found other values. Return that call's logits, or its NLL per token without smoothing or weights, and only "
        "tokens that it scores. To log a different loss on purpose, return a `mask` and pass `watch=False`."
    )


# The returned loss as the reference


def _is_reduction(loss: Tensor, nll: FloatArray) -> bool:
    """Return whether `loss` is the sum or the mean of `nll`."""
    tolerance = max(3e-5, torch.finfo(loss.dtype).eps)
    return any(math.isclose(nll.sum() / count, loss.item(), rel_tol=tolerance) for count in (1, max(1, len(nll))))


def _check_alternatives(returned: ReturnedLosses, batch: TokenBatch, scored: BoolArray, loss: Tensor) -> None:
    """Reject the mapping if a common mistake in it explains why it differs from `loss`."""
    alternatives = _load_alternatives(returned)
    if batch.ids is not None and scored.any():  # padding is the most frequent id in the first or the last column
        is_edge = np.zeros(returned.losses.tensors["nll"].shape, dtype=bool)
        is_edge[..., :1] = is_edge[..., -1:] = True
        edge_ids, counts = np.unique(batch.ids[scored & is_edge.ravel()], return_counts=True)
        if counts.max(initial=0) > 1 and loss.element_size() > 2:
            alternatives.append((IGNORED_TOKENS_MESSAGE, batch.nll[scored & (batch.ids != edge_ids[counts.argmax()])]))
    for message, nll in alternatives:
        if _is_reduction(loss, nll):
            raise UnsupportedStepError(message)


def _load_alternatives(returned: ReturnedLosses) -> list[tuple[str, FloatArray]]:
    alternatives = []
    for message, losses in returned.alternatives.items():
        with contextlib.suppress(ValueError):  # the targets may be invalid under the alternative
            batch, scored = load_token_batch(losses)
            if scored is not None and scored.any():
                alternatives.append((message, batch.nll[scored]))
    return alternatives


# The batch as the reference


def _check_granularity(returned: ReturnedLosses, position_count: int, sub_batches: list[SubBatch]) -> None:
    """Reject a mapping without a `mask` that has at most one loss per sample, and is not a next-token prediction."""
    if returned.has_mask or position_count > count_rows(sub_batches):
        return
    id_tensors = [tensor for sub_batch in sub_batches for tensor in find_id_tensors(sub_batch)]
    num_classes = returned.losses.num_classes or 0
    if any(tensor.numel() > position_count and tensor.numpy().max() >= num_classes for tensor in id_tensors):
        raise UnsupportedStepError(
            f"Expected {returned.description} to have one entry per token, but found one entry per sample or per "
            "batch. Return the per-token losses and a `mask`."
        )


def _check_shift_against_ids(
    returned: ReturnedLosses, batch: TokenBatch, scored: BoolArray, sub_batches: list[SubBatch]
) -> None:
    """Reject logits whose targets equal the model's input ids at the same positions."""
    if not returned.has_logits or returned.losses.shift or batch.ids is None or len(np.unique(batch.ids[scored])) < 2:
        return
    targets = batch.ids
    for sub_batch in sub_batches:
        named_inputs = list(sub_batch.find_tensors_by_suffix("input_ids").values())
        id_tensors = named_inputs or [tensor for tensor in find_id_tensors(sub_batch) if (tensor.numpy() > 1).any()]
        arrays = [tensor.numpy().ravel() for tensor in id_tensors]
        match_count = sum(ids.size == targets.size and bool((ids == targets)[scored].all()) for ids in arrays)
        # Labels match themselves. So one match is an input only by its name, or if the batch has no other input.
        has_other_input = len(arrays) > 1 or len(sub_batch.tensors) < len(sub_batch.shapes)
        if match_count > (0 if named_inputs or not has_other_input else 1):
            raise UnsupportedStepError(
                "The step returned labels that equal its input ids, so each token would be predicted from itself. "
                "Pass `shift=True`. If the step shifts or masks its inputs itself, return `nll` instead of `logits`."
            )
