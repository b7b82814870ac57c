"""Conversion of the arguments of `update` to a token batch. There is no trace, so axis 0 is the batch axis."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.labels import BatchLabels
from ppl_metrics.data.samplers import LoaderInfo, SamplerInfo
from ppl_metrics.data.token_batch import (
    BoolArray,
    PendingBatch,
    TargetLayout,
    TokenBatch,
    TokenPositions,
    make_summed_batch,
    make_token_batch,
)
from ppl_metrics.scoring.token_losses import DeferredLosses
from ppl_metrics.utilities import checks
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import (
    Diagnostic,
    UnsupportedStepError,
    format_option_name,
    make_option_diagnostic,
)
from ppl_metrics.utilities.transfer import HostCopy, TensorContainer, check_not_capturing


def score_update_inputs(
    arguments: dict[str, Any], groups: object, options: Options, check_probabilities: bool
) -> PendingBatch:
    check_not_capturing()
    deferred = DeferredLosses(arguments, options.ignore_index, options.shift, options.logit_metrics)
    if check_probabilities:
        flag_probabilities(deferred, arguments.get("preds"))
    labels = None
    containers: list[TensorContainer] = [deferred.tensors]
    if groups is not None:
        labels = BatchLabels("group_by", lambda _: groups, [SubBatch(None, LoaderInfo(None))])
        containers.append(labels.by_sub_batch)

    def read_batch() -> TokenBatch:
        batch, scored = load_token_batch(deferred)
        batch.sampler_infos = [SamplerInfo()]
        if scored is not None:
            if options.sequence_options or labels is not None:
                batch.token_positions = _make_token_positions(deferred)
            batch = batch.select_tokens(scored)
        if labels is not None and batch.token_positions is None:
            batch.diagnostics.append(make_missing_positions_diagnostic("group_by"))
        elif labels is not None:
            batch.groups = labels.expand_to_tokens(batch)
        return batch

    return PendingBatch(HostCopy(containers), read_batch)


def load_token_batch(deferred: DeferredLosses) -> tuple[TokenBatch, BoolArray | None]:
    """Return one token per position and the mask of scored positions, or for `mean_nll`, the sum and None."""
    if deferred.form == "mean_nll":
        return make_summed_batch(*deferred.to_host_sums()), None
    if deferred.tensors.get("has_probabilities"):
        raise UnsupportedStepError(checks.PROBABILITIES_MESSAGE)
    return make_token_batch(deferred.to_host_losses())


def flag_probabilities(deferred: DeferredLosses, logits: Tensor | None) -> None:
    """Make `load_token_batch` reject `deferred` if `logits` holds probabilities. This does not wait for the device."""
    if logits is not None and isinstance(flag := checks.looks_like_probabilities(logits), Tensor):
        deferred.tensors["has_probabilities"] = flag


def make_missing_positions_diagnostic(option: str) -> Diagnostic:
    message = (
        f"{format_option_name(option)} needs the sequence of each token, which cannot be inferred from the step. "
        "Return `nll` and `mask`, or `logits` and `target`, with shape [batch, time]."
    )
    return make_option_diagnostic(option, message)


def _make_token_positions(deferred: DeferredLosses) -> TokenPositions | None:
    scored_shape = tuple(deferred.tensors["nll"].shape)
    if len(scored_shape) < 2:
        return None
    shift = int(deferred.shift)
    shape = (*scored_shape[:-1], scored_shape[-1] + shift)  # the shape of the unshifted targets
    rows = shape[0]
    columns = max(1, math.prod(shape[1:]))

    element = np.arange(math.prod(shape)).reshape(shape)[..., shift:].ravel()
    row, column = np.divmod(element, columns)
    if "attention_mask" in deferred.tensors:
        attention_mask = deferred.tensors["attention_mask"].bool().numpy().reshape(rows, columns)
        left_padding = attention_mask.argmax(axis=1)
        column -= left_padding[row]
    return TokenPositions(
        sequence=row,
        position=np.maximum(column + 1 - shift, 1),
        flat_index=element,
        start=element - column,
        sub_batch=np.zeros(rows, dtype=np.int64),
        row=np.arange(rows),
        layouts=[TargetLayout(rows, shape)],
        is_traced=True,
        is_in_order=True,
    )
