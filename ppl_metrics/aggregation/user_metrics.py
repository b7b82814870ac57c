"""Run the torchmetrics of the `metrics` option on the counted tokens.

For each batch, a private copy of a metric is reset and updated, and its state becomes part of the batch's totals.
Deduplication, the reduction across ranks and checkpoints then apply to that state as they do to the sums.
"""

import copy
import functools
import inspect
import logging
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, override

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ppl_metrics.aggregation.metric_states import ELEMENTWISE_REDUCTIONS, Array, MetricState, StateValue, merge_states
from ppl_metrics.data.token_batch import FloatArray, IntArray
from ppl_metrics.metrics import BitsPerByte, CrossEntropy, Perplexity, get_state_lock, get_state_reductions
from ppl_metrics.utilities import torch_internals
from ppl_metrics.utilities.checks import Unit
from ppl_metrics.utilities.compute import Sums
from ppl_metrics.utilities.config import check_argument
from ppl_metrics.utilities.exceptions import Diagnostic, PerplexityWarning

logger = logging.getLogger(__name__)

_INPUT_NAMES = ("nll", "target", "mask")
_AVAILABLE_INPUTS = "Only `nll`, `target` and `mask` are available, and no logits"
_BASE_ATTRIBUTES = ("training", "compute_on_cpu", "dist_sync_on_step", "sync_on_compute", "compute_with_cache")
_RESERVED_NAMES = {"ppl", "ce", "tokens", "tokens_seen", "unread_batches", "ppl_macro", "ppl_low", "ppl_high"}
_RESERVED_NAMES |= {"ce_position", "ppl_step", "ppl_step_max", "ce_step", "accuracy_step", "entropy_step"}
_MAX_PADDED_RATIO = 4  # of an input's size to its token count


class MetricDiagnostic(Diagnostic):
    """A warning that one metric has no value. It is never an error, because the other metrics are unaffected."""

    @property
    @override
    def is_error(self) -> bool:
        return False

    @override
    def format_warning(self, *args: Any, **kwargs: Any) -> str:
        return self.message


class SequenceTokens:
    """The counted tokens of one batch, in the order of their sequences and positions."""

    def __init__(self, nll: FloatArray, ids: IntArray | None, lengths: IntArray) -> None:
        self._nll = nll.astype(np.float32)
        self.ids = ids
        self._lengths = lengths  # [sequences], all positive
        self._starts = lengths.cumsum() - lengths

    def iterate_inputs(self, allows_padding: bool) -> Iterator[dict[str, Tensor]]:
        """Yield `nll`, `target` and `mask` of shape [sequences, time], with each sequence in one row of one item."""
        lengths = self._lengths
        if not allows_padding:
            buckets = lengths
        elif len(lengths) * lengths.max() > _MAX_PADDED_RATIO * len(self._nll):
            buckets = np.frexp(lengths)[1]  # padding packed documents to the longest one could take quadratic memory
        else:
            buckets = np.zeros_like(lengths)
        for bucket in set(buckets.tolist()):
            is_selected = buckets == bucket
            columns = np.arange(lengths[is_selected].max())
            mask = columns < lengths[is_selected, None]
            index = np.where(mask, self._starts[is_selected, None] + columns, 0)
            arrays = {"nll": np.where(mask, self._nll[index], np.float32(0)), "mask": mask}
            if self.ids is not None:
                arrays["target"] = np.where(mask, self.ids[index].astype(np.int64), -100)
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}


class UserMetric:
    """A private CPU copy of one metric. Its methods take and return states, so it retains none between calls.

    Attributes:
        higher_is_better: The attribute of the metric.
        needs_tokens: False if the total NLL and the token count determine the value, so that no step updates it.
        keys: The keys that it produced for a test input: its name, or `name_key` for each key of a returned dict.
        fingerprint: Its class, scalar attributes and states. A saved state is loaded only if these are unchanged.
    """

    def __init__(self, name: str, metric: Metric, reserved_names: frozenset[str] = frozenset()) -> None:
        self.name = name
        self.higher_is_better = metric.higher_is_better
        self.keys = [name]
        self._reserved_names = reserved_names
        self._has_warned = False
        self._metric = metric = _copy_metric(metric).to("cpu")
        metric.reset()
        if isinstance(metric, Perplexity | CrossEntropy | BitsPerByte):
            metric.shift = False  # each NLL is already aligned with its target
        ignore_index = getattr(metric, "ignore_index", None)
        self._ignores_token_id = isinstance(ignore_index, Real) and not ignore_index < 0
        is_token_mean = type(metric) in (Perplexity, CrossEntropy) and metric.average == "token"
        self.needs_tokens = not is_token_mean or self._ignores_token_id

        self._input_names, self._allows_padding = _parse_update_signature(metric)
        self._reductions = _get_reductions(metric)
        self._defaults: dict[str, Any] = copy.deepcopy(metric.metric_state)
        attributes = {
            key: value
            for key, value in vars(metric).items()
            if isinstance(value, int | float | str) and not key.startswith("_") and key not in _BASE_ATTRIBUTES
        }
        states = {
            key: (value, list(getattr(self._defaults[key], "shape", ()))) for key, value in self._reductions.items()
        }
        self.fingerprint = f"{type(metric).__name__}({sorted(attributes.items())}, {sorted(states.items())})"
        if self.needs_tokens:
            self._check_merging()

    @property
    def option_name(self) -> str:
        """The value of `Diagnostic.invalidates` that applies to this metric alone."""
        return f"metrics/{self.name}"

    def make_diagnostic(self, reason: str) -> Diagnostic:
        message = f"The metric {self.name!r} is omitted for this epoch, because {reason} Other keys are unaffected."
        return MetricDiagnostic(self.option_name, message, invalidates=self.option_name)

    def compute_state(self, tokens: SequenceTokens) -> MetricState:
        """Return the state of one batch."""
        with get_state_lock(), torch.autocast("cpu", enabled=False):
            self._metric.reset()
            self._update(self._metric, tokens)
            return self._read_state(self._metric)

    def compute_values(self, state: MetricState | None, sums: Sums) -> dict[str, float]:
        """Return the values for `state`, or for `sums` unless `needs_tokens`. If `compute` raises, warn instead."""
        metric = self._metric
        # All meters share the default metrics, so the state must also be cleared under the lock.
        with get_state_lock(), torch_internals.disable_torch_function(), torch.autocast("cpu", enabled=False):
            try:
                self._load_state(metric, state or {})
                if not self.needs_tokens and sums.tokens:
                    mean_nll, tokens = torch.tensor([sums.nll / sums.tokens, sums.tokens], dtype=torch.float64)
                    metric.update(mean_nll=mean_nll, tokens=tokens)
                return self._flatten_result(_compute_without_sync(metric))
            except Exception as error:
                logger.debug("Failed to compute the metric %r.", self.name, exc_info=True)
                if not self._has_warned:
                    self._has_warned = True
                    diagnostic = self.make_diagnostic(f"its `compute` failed ({type(error).__name__}: {error}).")
                    warnings.warn(diagnostic.message, PerplexityWarning, stacklevel=1)
                return {}
            finally:
                self._load_state(metric, {})

    def is_compatible(self, state: MetricState) -> bool:
        """Return whether a loaded `state` can be merged with the states of this metric."""
        return {name: value.reduction for name, value in state.items()} == self._reductions and all(
            value.reduction == "cat" or [array.shape for array in value.arrays] == [self._defaults[name].shape]
            for name, value in state.items()
        )

    def _update(self, metric: Metric, tokens: SequenceTokens) -> None:
        if tokens.ids is None and self._ignores_token_id:
            raise ValueError("Its `ignore_index` needs the ID of each token. Return the `target` too")
        for inputs in tokens.iterate_inputs(self._allows_padding):
            metric.update(**{name: inputs[name] for name in self._input_names if name in inputs})

    def _read_state(self, metric: Metric) -> MetricState:
        state = {}
        for name, reduction in self._reductions.items():
            value = getattr(metric, name)
            if reduction == "cat":
                if not isinstance(value, list) or not all(isinstance(item, Tensor) for item in value):
                    raise TypeError(f"Its state `{name}` cannot be saved, because it is not a list of tensors.")
                state[name] = StateValue("cat", ([_to_array(item) for item in value],))
                continue
            array = _to_array(torch.as_tensor(value))
            shape = tuple(self._defaults[name].shape)
            if array.size != math.prod(shape):
                raise ValueError(
                    f"Its state `{name}` cannot be merged, because `update` changed its shape from {shape} to "
                    f"{array.shape}. Give its default the final shape."
                )
            if reduction == "sum":
                array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
            state[name] = StateValue(reduction, ([array.reshape(shape)],))
        return state

    def _load_state(self, metric: Metric, state: MetricState) -> None:
        for name, default in self._defaults.items():
            tensors = [torch.from_numpy(array.copy()) for array in state[name].arrays] if name in state else []
            if isinstance(default, list):
                setattr(metric, name, tensors)
            elif not tensors:
                setattr(metric, name, default.clone())
            else:
                setattr(metric, name, tensors[0].to(default.dtype) if default.is_floating_point() else tensors[0])

    def _flatten_result(self, result: object) -> dict[str, float]:
        """Convert the result of `compute`, a scalar or a dict of scalars, to values by key."""
        results = {self.name: result}
        if isinstance(result, Mapping) and self.name not in ("ppl", "ce"):
            results = {f"{self.name}_{key}": value for key, value in result.items()}
        values = {}
        for key, value in results.items():
            if key != self.name and key.partition("/")[0] in self._reserved_names:
                raise ValueError(f"Its key {key!r} is already in use. Rename the metric.")
            if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
                value = value.item()
            if not isinstance(value, Real):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise TypeError(f"Expected `compute` to return a scalar for {key!r}, but got {found}.")
            values[key] = float(value)
        return values

    def _check_merging(self) -> None:
        """Raise unless updating with two test batches equals merging their states in the opposite order."""
        batches = [
            SequenceTokens(np.array([0.5, 2.25, 7.0, 1.5, 3.0]), np.array([1, 0, 2, 1, 3]), np.array([3, 2])),
            SequenceTokens(np.array([4.5, 0.125, 12.0]), np.array([2, 3, 1]), np.array([3])),
        ]
        sequential, merged, *partial_metrics = (_copy_metric(self._metric) for _ in range(4))
        try:
            for metric, tokens in zip(partial_metrics, batches, strict=True):
                self._update(metric, tokens)
                self._update(sequential, tokens)
            result = _compute_without_sync(sequential)
        except Exception as error:
            if isinstance(error, TypeError) and re.search("missing .* required|unexpected keyword", str(error)):
                raise TypeError(f"{_AVAILABLE_INPUTS}, but passing them raised a TypeError: {error}.") from None
            # The test input may be invalid for this metric. If real input fails too, that is reported as a warning.
            logger.debug("The metric %r raised for the test input.", self.name, exc_info=True)
            return
        expected = self._flatten_result(result)
        self.keys = list(expected)
        self._load_state(merged, merge_states(*map(self._read_state, reversed(partial_metrics))))
        try:
            actual = self._flatten_result(_compute_without_sync(merged))
        except Exception as error:
            logger.debug("The metric %r raised for a merged state.", self.name, exc_info=True)
            actual = {type(error).__name__: math.nan}
        if actual.keys() != expected.keys() or not all(
            np.isclose(actual[key], expected[key], rtol=1e-4, equal_nan=True) for key in expected
        ):
            raise ValueError(
                f"Its state cannot be merged: two test batches gave {expected}, but their merged states gave {actual}. "
                "Register every attribute that `update` changes with `add_state`, and do not depend on the batch order."
            )


def prepare_metrics(metrics: object, option_keys: Mapping[str, bool]) -> dict[str, UserMetric]:
    """Validate and copy the `metrics` argument. `option_keys` tells whether an option produces each of its keys."""
    if metrics is None:
        return {}
    is_valid = isinstance(metrics, Mapping | MetricCollection)
    check_argument("metrics", metrics, is_valid, "a dict of torchmetrics by name, or a `MetricCollection`")
    # `MetricCollection.items` modifies the states of its members.
    collection: Any = _copy_metric(metrics) if isinstance(metrics, MetricCollection) else metrics
    builtin_names = frozenset([*_RESERVED_NAMES, *(key for key, is_enabled in option_keys.items() if is_enabled)])
    prepared = {}
    used_keys: set[str] = set()
    for name, metric in collection.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"The keys of `metrics` must be non-empty strings, but got {name!r}.")
        check_argument(f"metrics[{name!r}]", metric, isinstance(metric, Metric), "a `torchmetrics.Metric` instance")
        try:
            if name not in ("ppl", "ce") and name.partition("/")[0] in builtin_names:
                raise ValueError("Its name is a built-in key, of which only `ppl` and `ce` can be replaced. Rename it.")
            with torch_internals.disable_torch_function():
                prepared[name] = UserMetric(name, metric, builtin_names.union(collection.keys()) - {name})
            if duplicate_keys := used_keys.intersection(prepared[name].keys):
                raise ValueError(f"Its key {min(duplicate_keys)!r} is already in use. Rename the metric.")
        except (TypeError, ValueError) as error:
            raise ValueError(f"`metrics[{name!r}]` ({type(metric).__name__}) is unsupported. {error}") from None
        used_keys.update(prepared[name].keys)
    return prepared


@functools.cache
def get_default_metrics(unit: Unit) -> dict[str, UserMetric]:
    with torch_internals.disable_torch_function(), torch.inference_mode(False):
        return {"ppl": UserMetric("ppl", Perplexity()), "ce": UserMetric("ce", CrossEntropy(unit=unit))}


def _copy_metric[Module: torch.nn.Module](metric: Module) -> Module:
    """Deep-copy `metric` without its process group and its autograd graphs, which cannot be copied."""
    memo: dict[int, object] = {}
    for module in metric.modules():
        for name, value in vars(module).items():
            if name == "process_group":
                memo[id(value)] = None
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(metric, memo)


def _compute_without_sync(metric: Metric) -> object:
    """Call the class's `compute`. The instance's wrapper would sync ranks again, and cache the result."""
    return type(metric).compute(metric)


def _parse_update_signature(metric: Metric) -> tuple[tuple[str, ...], bool]:
    """Return the inputs that `update` accepts, and whether it names `mask`, so that it can receive padded rows."""
    signature = inspect.signature(metric.update)
    parameters = signature.parameters.values()
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    names = tuple(item.name for item in named if item.name in _INPUT_NAMES and item.kind != item.POSITIONAL_ONLY)
    has_mask = "mask" in names
    if any(item.kind == item.VAR_KEYWORD for item in parameters):
        names = _INPUT_NAMES
    missing = [item.name for item in named if item.default is item.empty and item.name not in names]
    if "nll" not in names:
        missing += [item.name for item in named if item.name in ("preds", "logits")]
    if missing or not names:
        found = f"requires `{missing[0]}`" if missing else "takes none of them"
        raise TypeError(
            f"{_AVAILABLE_INPUTS}, but its `update` {found}. Define `update` with those keywords. For metrics of the "
            "logits, pass `accuracy=True` or `entropy=True`."
        )
    return names, has_mask


def _get_reductions(metric: Metric) -> dict[str, str]:
    """Return the name of each state's reduction, and raise unless all are associative."""
    if any(isinstance(module, Metric) for module in metric.modules() if module is not metric):
        raise TypeError("Its state cannot be merged, because it wraps another metric. Pass that metric instead.")
    if not metric.metric_state:
        raise TypeError("Its state cannot be merged or saved, because it registers none. Use `add_state`.")
    reductions = {}
    for name, function in get_state_reductions(metric).items():
        reduction = getattr(function, "__name__", str(function)).removeprefix("dim_zero_")
        is_builtin = getattr(function, "__module__", "").startswith("torchmetrics.")
        is_list = isinstance(getattr(metric, name), list)
        if is_list and (function is None or (is_builtin and reduction == "cat")):
            reductions[name] = "cat"
        elif not is_list and is_builtin and reduction in ELEMENTWISE_REDUCTIONS:
            reductions[name] = reduction
        else:
            raise ValueError(
                f'Its state `{name}` cannot be merged, because its `dist_reduce_fx` is `{reduction}`. Use "sum", '
                '"max" or "min" for a tensor, or "cat" for a list.'
            )
    return reductions


def _to_array(tensor: Tensor) -> Array:
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise TypeError("Its state cannot be saved, because it contains a complex or sparse tensor.")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()
