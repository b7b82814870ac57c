"""Stateless metric functions.

Results are float32, or float64 for float64 input. On an accelerator or under `torch.compile`, an invalid value gives
NaN instead of raising, because reading it would stall the device or break the graph.
"""

import torch
from torch import Tensor

from ppl_metrics import scoring
from ppl_metrics.scoring.token_losses import TokenLosses, score_batch, sum_logit_losses
from ppl_metrics.utilities import checks
from ppl_metrics.utilities.checks import Average, Unit
from ppl_metrics.utilities.compute import convert_unit

__all__ = ["cross_entropy", "entropy", "linear_token_nll", "perplexity", "token_nll"]


def token_nll(
    preds: Tensor,
    target: Tensor,
    ignore_index: int | None = -100,
    *,
    unit: Unit = "nats",
    shift: bool = False,
    mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Compute the negative log-likelihood (NLL) of each target.

    Args:
        preds: Logits or log-probabilities, [..., vocab_size].
        target: Token ids [...], or probabilities of the same shape as `preds`.
        ignore_index: The target id that is not scored, or None.
        unit: "nats" or "bits".
        shift: Whether position t is scored against target t + 1.
        mask: 1 for each target to score, [...].
        attention_mask: 1 for each position that is not padding, [...].

    Returns:
        The NLLs, with 0 at unscored positions. The shape is [...], one position shorter under `shift`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has an invalid shape or value.

    >>> token_nll(torch.zeros(2, 8), torch.tensor([5, -100]), unit="bits")
    tensor([3., 0.])
    """
    checks.check_selection(ignore_index, shift)
    masks = {"mask": mask, "attention_mask": attention_mask}
    losses = score_batch("preds", ignore_index, shift, preds=preds, target=target, **masks)
    return _fill_nan_on_error(convert_unit(losses.nll, unit), losses)


def linear_token_nll(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int | None = -100,
    *,
    unit: Unit = "nats",
    shift: bool = False,
    mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Compute `token_nll(F.linear(hidden, weight, bias), target)` without materializing all the logits.

    `hidden` is [..., features], `weight` is [vocab_size, features], `target` is [...] and `bias` is [vocab_size].
    See `token_nll` for the other arguments and the exceptions.

    Returns:
        The NLLs as `token_nll` returns them, but without a gradient.

    >>> linear_token_nll(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([1, 3]), unit="bits")
    tensor([2., 2.])
    """
    checks.check_selection(ignore_index, shift)
    hidden, weight, bias = checks.as_linear_head(hidden, weight, bias)
    head = {"hidden": hidden, "weight": weight, "bias": bias}
    losses = score_batch("linear", ignore_index, shift, target=target, mask=mask, attention_mask=attention_mask, **head)
    return _fill_nan_on_error(convert_unit(losses.nll, unit), losses)


def cross_entropy(
    preds: Tensor,
    target: Tensor,
    ignore_index: int | None = -100,
    *,
    unit: Unit = "nats",
    shift: bool = False,
    average: Average = "token",
    mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Compute the mean NLL of the scored tokens. See `token_nll` for the arguments and exceptions.

    Returns:
        The mean over tokens or, with `average="sequence"`, the mean of the means along the last axis of `target`.

    >>> predicted, actual = torch.tensor([0.25, 0.25, 0.5]), torch.tensor([0.5, 0.25, 0.25])
    >>> cross_entropy(predicted.log(), actual, unit="bits")
    tensor(1.7500)
    """
    mean = _compute_mean_nll(preds, target, ignore_index, shift, average, mask=mask, attention_mask=attention_mask)
    return _cast_result(convert_unit(mean, unit), like=preds)


def perplexity(
    preds: Tensor,
    target: Tensor,
    ignore_index: int | None = -100,
    *,
    shift: bool = False,
    average: Average = "token",
    mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Compute the perplexity of the scored tokens. See `token_nll` for the arguments and exceptions.

    Returns:
        The exponential of `cross_entropy` in nats, with the same `average`.

    >>> perplexity(torch.zeros(1, 2, 8), torch.tensor([[0, 7]]))
    tensor(8.)
    """
    mean = _compute_mean_nll(preds, target, ignore_index, shift, average, mask=mask, attention_mask=attention_mask)
    return _cast_result(mean.exp(), like=preds)


def entropy(preds: Tensor, mask: Tensor | None = None, *, unit: Unit = "nats") -> Tensor:
    """Compute the entropy of the predicted distributions. See `token_nll` for the arguments and exceptions.

    Returns:
        The mean over the positions that `mask` selects.

    >>> entropy(torch.tensor([0.5, 0.25, 0.25, 0.0]).log(), unit="bits")
    tensor(1.5000)
    """
    losses = score_batch("entropy", None, False, preds=preds, mask=mask)
    total, count = losses.compute_sums()
    return _cast_result(_fill_nan_on_error(convert_unit(total / count, unit), losses), like=preds)


def _compute_mean_nll(
    preds: Tensor, target: Tensor, ignore_index: int | None, shift: bool, average: Average, **masks: Tensor | None
) -> Tensor:
    """Return the mean NLL in nats, as float64."""
    checks.check_choice("average", average, "token", "sequence")
    checks.check_selection(ignore_index, shift)
    if average == "token":
        totals = sum_logit_losses(preds, target, masks["mask"], masks["attention_mask"], ignore_index, shift)
        if totals is not None:
            return totals[3]
    losses = score_batch("preds", ignore_index, shift, preds=preds, target=target, **masks)
    total, count = losses.compute_sums(average)
    return _fill_nan_on_error(total / count, losses)


def _fill_nan_on_error(result: Tensor, losses: TokenLosses) -> Tensor:
    """Turn an error flag into NaN, because a function has no later `compute` to raise from."""
    if not losses.error_flags:
        return result
    return result.masked_fill(losses.combine_error_flags(result.device), torch.nan)


def _cast_result(result: Tensor, like: Tensor) -> Tensor:
    """Cast before moving to the device of `like`, because MPS has no float64."""
    return result.to(scoring.get_result_dtype(like)).to(like.device)
