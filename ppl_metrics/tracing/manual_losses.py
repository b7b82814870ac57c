"""Detects losses on log-probabilities: `F.nll_loss`, and manual losses that use an index or a one-hot product.

    -logits.log_softmax(-1).gather(-1, target[..., None])

A manual loss is only a candidate. It is scored like any loss call, and the analysis discards it unless the gathered
values equal the log-probabilities that scoring computed.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from ppl_metrics import scoring
from ppl_metrics.tracing.graph import (
    CAST_OPS,
    CONSTANT,
    IDS,
    LOSS,
    Operation,
    detach_copy,
    find_instances,
    replace_instances,
)
from ppl_metrics.tracing.loss_calls import (
    LogNormalizer,
    LossArguments,
    LossCall,
    LossCallRecorder,
    gather_targets,
    is_in_metric,
)
from ppl_metrics.utilities import checks

_LOG_SOFTMAX_OPS = frozenset({"log_softmax", "special_log_softmax"})

_LOGSUMEXP_OPS = frozenset({"logsumexp", "special_logsumexp"})
_INDEXING_OPS = frozenset({"gather", "take_along_dim", "__getitem__"})
_ONE_HOT_OPS = frozenset({"one_hot", "scatter", "scatter_", "eq", "__eq__", "__getitem__"})
_RESHAPE_OPS = frozenset({"view", "reshape", "flatten"})
_PRODUCT_OPS = frozenset({"mul", "mul_", "where", "kl_div", "einsum", "masked_select", "__getitem__"})

MANUAL_LOSS_ENTRY_OPS = (
    _LOG_SOFTMAX_OPS | _LOGSUMEXP_OPS | {"softmax", "log", "gather", "take_along_dim", "scatter", "scatter_"}
)
"""The operations that must be recorded even if none of their inputs is traced."""

_DISTRIBUTION_PRESERVING_OPS = CAST_OPS | {"clone", "neg"}
_DISTRIBUTION_MIXING_OPS = frozenset({"sum", "mean", "logsumexp", "max", "cumsum", "sort", "topk"})

LogitsGetter = Callable[[], Tensor]


class LogProbTracker:
    """Maps the results of `log_softmax`, and their casts, negations and rearrangements, to logits. Eager mode only.

    A 16-bit `log_softmax` has a relative rounding error of up to 1/500, so an exact metric needs its input logits. They
    are retained while the log-probabilities are alive, at most until the step ends. Log-probabilities of 32 or 64 bits
    serve as logits themselves, so nothing is retained for them.
    """

    def __init__(self) -> None:
        # Maps each tensor to its `LogitsGetter`, or to None if the tensor is as precise as its logits.
        self._getters: Any = WeakIdKeyDictionary()

    def get_logits(self, scores: Tensor) -> Tensor | None:
        """Return the logits of `scores`, or None if `scores` is not known to hold log-probabilities."""
        if scores not in self._getters:
            return None
        return self._resolve_getter(scores)()

    def record_operation(self, operation: Operation) -> None:
        if operation.traits.name in _LOG_SOFTMAX_OPS:
            result = operation.results[0]
            is_rounded = result.element_size() < 4
            self._getters[result] = _make_getter(operation.tensors[0]) if is_rounded else None
            return

        float_tensors = [tensor for tensor in operation.tensors if tensor.is_floating_point()]
        if operation.traits.name in CAST_OPS:
            float_tensors = float_tensors[:1]  # a second tensor supplies only its dtype
        if not float_tensors or not all(tensor in self._getters for tensor in float_tensors):
            return
        if operation.traits.is_in_place:
            del self._getters[float_tensors[0]]
        elif operation.traits.name in _DISTRIBUTION_PRESERVING_OPS or _is_rearrangement(operation):
            self._propagate_getters(operation, float_tensors)

    def _propagate_getters(self, operation: Operation, sources: list[Tensor]) -> None:
        are_sources_exact = not any(self._getters[source] for source in sources) and operation.traits.name != "neg"
        for index, result in enumerate(operation.results):
            if are_sources_exact and result.dtype in (torch.float32, torch.float64):
                self._getters[result] = None
            elif not _is_rearrangement(operation):
                self._getters[result] = self._resolve_getter(sources[0])
            elif result.is_floating_point():
                getters = [self._resolve_getter(tensor) for tensor in operation.tensors]
                placeholders = [_Placeholder()] * len(getters)
                args, kwargs = replace_instances(Tensor, operation.args, operation.kwargs, placeholders)
                getter = functools.partial(_rearrange_logits, operation.func, args, kwargs, getters, index)
                self._getters[result] = getter

    def _resolve_getter(self, tensor: Tensor) -> LogitsGetter:
        getter: LogitsGetter = self._getters.get(tensor) or _make_getter(tensor)
        return getter


class _Placeholder:
    """Replaces a tensor in stored arguments."""


def _make_getter(tensor: Tensor) -> LogitsGetter:
    detached = tensor.detach()
    return lambda: detached


def _is_rearrangement(operation: Operation) -> bool:
    traits = operation.traits
    return traits.is_replayable and not traits.is_pointwise and traits.name not in _DISTRIBUTION_MIXING_OPS


def _rearrange_logits(func: Any, args: Any, kwargs: dict[str, Any], getters: list[LogitsGetter], index: int) -> Tensor:
    """Apply to the logits the operation that the step applied to the log-probabilities."""
    args, kwargs = replace_instances(_Placeholder, args, kwargs, [getter() for getter in getters])
    return find_instances(Tensor, [func(*args, **kwargs)])[index]


class ManualLossDetector:
    """Detects manual losses. In compiled code it detects only indexing, because storing logits would copy them."""

    def __init__(self, recorder: LossCallRecorder) -> None:
        self._recorder = recorder
        self._tracer = recorder.tracer
        self.is_tracking = False  # log-probabilities or one-hot tensors exist, so every operation is recorded
        self._log_probs: LogProbTracker | None = None
        self._one_hots: Any = None  # maps each one-hot tensor [..., num_classes] to its target ids
        self._last_softmax: weakref.ref[Tensor] | None = None  # the latest result of `softmax`
        self._pending_gather: tuple[weakref.ref[Tensor], LossCall] | None = None  # the latest gather from it

    def release(self) -> None:
        self._log_probs = None
        self._one_hots = None
        self.is_tracking = False

    def record_operation(self, operation: Operation) -> bool:
        """Record `operation`, and return whether it was a loss call."""
        name = operation.traits.name
        kinds = operation.kinds
        is_indexed_by_ids = name in _INDEXING_OPS and len(kinds) > 1 and kinds[-1] == IDS and kinds[0] != LOSS
        if is_indexed_by_ids and self._record_indexing(operation):
            return True
        if name in _LOGSUMEXP_OPS and kinds[0] != LOSS:
            normalizer = LogNormalizer(detach_copy(checks.as_tensor("loss", operation.results[0])))
            self._recorder.normalizers.add(normalizer)
            self._tracer.register_record(normalizer)
        return not is_compiling() and self._record_eager_operation(operation)

    def record_nll_loss(self, arguments: LossArguments, result: Tensor) -> None:
        """Record `F.nll_loss`. It accepts any input, so the analysis checks `target_values` for log-probabilities."""
        assert arguments.input_tensor is not None
        logits = self._get_logits(arguments.input_tensor)
        if logits is not None and logits.ndim > 2:
            logits = logits.movedim(1, -1)
        call = self._score_call(arguments, logits)
        call.target_values = gather_targets(arguments.logits, call.ids * call.scored)
        self._recorder.add(call, result)

    def record_soft_targets(self, arguments: LossArguments, result: Tensor) -> None:
        """Record a loss call with class probabilities as targets, if they are one-hot or smoothed one-hot."""
        if is_compiling() or not self.is_tracking or arguments.target not in self._one_hots:
            return
        if arguments.head is None and arguments.target.ndim == 2:
            one_hot = self._make_one_hot_arguments(arguments.function, arguments.logits, arguments.target)
            self._recorder.add(self._recorder.score(one_hot), result)

    def record_package_function(self, name: str, args: tuple[Any, ...], result: Tensor) -> None:
        """Record a call to a ppl_metrics scoring function, whose `result` is already the exact NLL."""
        if name.startswith("linear"):
            hidden, weight, bias, ids, scored = args[:5]
            arguments = LossArguments(
                "a ppl_metrics function", hidden, ids, head=scoring.LinearHead(weight, bias), scored=scored
            )
        elif args[1] is not None and not args[1].is_floating_point():
            arguments = LossArguments("a ppl_metrics function", args[0], args[1], scored=args[2])
        else:
            return
        row_scores = scoring.RowScores(detach_copy(result))
        scorer = None if self._recorder.logit_metrics else lambda ids, scored: row_scores
        call = self._recorder.score(arguments, scorer)
        call.is_metric_update = is_in_metric()
        self._recorder.add(call, result)

    def _record_eager_operation(self, operation: Operation) -> bool:
        name = operation.traits.name
        if name == "softmax":
            self._last_softmax = weakref.ref(operation.results[0])
        elif name == "log" and self._pending_gather is not None and self._pending_gather[0]() is operation.tensors[0]:
            self._add_manual_call(
                self._pending_gather[1], operation.results[0], target_values=detach_copy(operation.results[0])
            )
            self._pending_gather = None
            return True
        elif name in _ONE_HOT_OPS and IDS in operation.kinds and self._register_one_hot(operation):
            return False
        elif name in _LOG_SOFTMAX_OPS or self.is_tracking:
            self._start_tracking().record_operation(operation)
            return self._propagate_one_hot(operation)
        return False

    def _start_tracking(self) -> LogProbTracker:
        if self._log_probs is None:
            self.is_tracking = True
            self._log_probs = LogProbTracker()
            self._one_hots = WeakIdKeyDictionary()
        return self._log_probs

    def _get_logits(self, scores: Tensor) -> Tensor | None:
        if is_compiling() or self._log_probs is None:
            return None
        return self._log_probs.get_logits(scores)

    def _score_call(self, arguments: LossArguments, logits: Tensor | None) -> LossCall:
        """Score `logits` if they are known, and otherwise the log-probabilities in `arguments`."""
        if logits is not None:
            arguments = LossArguments(arguments.function, logits, *arguments[2:])
        call = self._recorder.score(arguments)
        call.is_from_log_probs = logits is None
        return call

    def _add_manual_call(
        self, call: LossCall, result: Tensor, target_values: Tensor, is_full_product: bool = False
    ) -> None:
        call.is_manual = True
        call.target_values = target_values
        # A replay keeps only the target's column of a full product.
        self._recorder.add(call, result, result.shape[:-1] + (1,) if is_full_product else None)  # noqa: RUF005

    # Indexing

    def _record_indexing(self, operation: Operation) -> bool:
        scores = operation.tensors[0]
        result = operation.results[0]
        index = operation.tensors[-1]
        # Float-derived ids are sampled tokens or a router's expert indices, not targets.
        if not scores.is_floating_point() or self._tracer.get_or_create_node(index).is_derived_from_floats:
            return False
        is_softmax = not is_compiling() and self._last_softmax is not None and self._last_softmax() is scores
        logits = scores.detach().log() if is_softmax else self._get_logits(scores)
        selection = self._get_rows_and_targets(operation, scores.detach() if logits is None else logits)
        if selection is None:
            return False

        rows, target = selection
        name = f"a manual `{operation.traits.name.strip('_')}`"
        call = self._recorder.score(LossArguments(name, rows, target, input_tensor=scores))
        call.is_from_log_probs = is_softmax or logits is None
        if is_softmax:
            self._pending_gather = weakref.ref(result), call
            return False
        self._add_manual_call(call, result, target_values=detach_copy(result))
        return True

    def _get_rows_and_targets(self, operation: Operation, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return logits [..., num_classes] and targets [...] if the operation selects one entry per row, else None."""
        index = operation.tensors[-1]
        if operation.traits.name == "__getitem__":
            key = operation.args[1] if isinstance(operation.args[1], tuple) else (operation.args[1],)
            if len(key) != logits.ndim or key[-1] is not index or index.shape != operation.results[0].shape:
                return None
            # Assume that constant row indices are an `arange` over all rows. If not, the `target_values` check fails.
            selects_all_rows = all(kind == CONSTANT for kind in operation.kinds[1:-1])
            if not selects_all_rows or logits.shape[:-1] != index.shape:
                logits = logits[key[:-1]]
        else:
            dims = [value for value in (*operation.args[1:], operation.kwargs.get("dim")) if isinstance(value, int)]
            if len(dims) == 0 or index.shape[dims[0]] != 1 or logits.shape[dims[0]] == 1:
                return None
            index = self._tracer.run_traced(Tensor.squeeze, index, dims[0])
            logits = logits.movedim(dims[0], -1)[tuple(slice(length) for length in index.shape)]
        return (logits, index) if logits.shape[:-1] == index.shape else None

    # One-hot products

    def _register_one_hot(self, operation: Operation) -> bool:
        is_table_lookup = operation.traits.name == "__getitem__"
        if is_table_lookup and operation.kinds[0] != CONSTANT:  # `torch.eye(num_classes)[ids]` indexes a constant
            return False
        index = operation.tensors[operation.kinds.index(IDS)]
        result = operation.results[0]
        row_shape = result.shape[:-1]
        if index.shape not in (row_shape, (*row_shape, 1)) or index.shape == result.shape:
            return False
        if self._tracer.get_or_create_node(index).is_derived_from_floats:
            return False
        self._start_tracking()
        target = self._tracer.run_traced(Tensor.clone, index)
        self._one_hots[result] = self._tracer.run_traced(Tensor.reshape, target, row_shape)
        return True

    def _propagate_one_hot(self, operation: Operation) -> bool:
        one_hots = [tensor for tensor in operation.tensors if tensor in self._one_hots]
        if not one_hots:
            return False
        weights = one_hots[0]
        result = operation.results[0]
        traits = operation.traits
        scores = [
            tensor
            for tensor, kind in zip(operation.tensors, operation.kinds, strict=True)
            if tensor.is_floating_point() and tensor.shape == weights.shape
            if kind != CONSTANT and tensor not in self._one_hots
        ]
        if len(one_hots) == len(scores) == 1 and traits.name in _PRODUCT_OPS:
            return self._record_product(traits.name, scores[0], weights, result)

        # Smoothing, masking and reshaping preserve each row's target.
        preserves_rows = result.numel() == weights.numel() and result.shape[-1:] == weights.shape[-1:]
        preserves_positions = traits.is_pointwise or traits.is_in_place or traits.name in _RESHAPE_OPS
        has_one_target = all(self._one_hots[tensor] is self._one_hots[weights] for tensor in one_hots)
        if preserves_rows and preserves_positions and has_one_target and not scores:
            self._one_hots[result] = self._one_hots[weights]
        else:
            self._one_hots.pop(result, None)
        return False

    def _record_product(self, name: str, scores: Tensor, weights: Tensor, result: Tensor) -> bool:
        is_full_product = result.shape == scores.shape
        if not is_full_product and result.numel() not in (1, scores.shape[:-1].numel()):
            return False
        arguments = self._make_one_hot_arguments(f"a one-hot `{name.strip('_')}`", scores, weights)
        call = self._score_call(arguments, self._get_logits(scores))
        self._add_manual_call(call, result, gather_targets(scores, call.ids * call.scored), is_full_product)
        return True

    def _make_one_hot_arguments(self, function: str, scores: Tensor, weights: Tensor) -> LossArguments:
        target = self._tracer.run_traced(Tensor.reshape, self._one_hots[weights], scores.shape[:-1])
        scored = gather_targets(weights, target.clamp(min=0)) != 0  # padding is a row of zeros
        return LossArguments(function, scores, target, scored=scored, input_tensor=scores)
