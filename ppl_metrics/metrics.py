"""The torchmetrics classes.

Pickles of released versions refer to this module and to the instance attributes by name, so do not rename them.
"""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import plot, rank_zero_warn

from ppl_metrics.scoring.token_losses import TokenLosses, score_batch, sum_logit_losses
from ppl_metrics.utilities import checks, torch_internals, transfer
from ppl_metrics.utilities.checks import Average, Unit
from ppl_metrics.utilities.compute import NATS_PER_UNIT, Sums, is_negative_sum
from ppl_metrics.utilities.exceptions import PerplexityWarning

__all__ = ["BitsPerByte", "CrossEntropy", "Entropy", "Perplexity"]

_STATE_LOCK = threading.RLock()  # shared by all metrics, because a lock attribute could not be pickled


def get_state_lock() -> contextlib.AbstractContextManager[object]:
    """Return the lock that guards metric state, or a no-op under torch.compile, which cannot trace a lock."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _STATE_LOCK


def set_update_count(metric: Metric, count: int) -> None:
    """Set the private update counter of a torchmetrics metric."""
    metric._update_count = count


def get_state_reductions(metric: Metric) -> dict[str, Any]:
    """Return the function that `add_state` stored for each state's `dist_reduce_fx`."""
    torch_internals.require_attributes("torchmetrics", metric, "_reductions")
    return metric._reductions


@torch.library.custom_op("ppl_metrics::copy_state", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _copy_outside_cuda_graphs(state: Tensor) -> list[Tensor]:
    """Clone the state outside any CUDA graph, whose outputs are overwritten by the next compiled call."""
    return [value.clone() for value in state]


_copy_outside_cuda_graphs.register_fake(lambda state: [value.clone() for value in state])


def _add_pairwise(state: Sequence[Tensor], increments: Sequence[Tensor]) -> Sequence[Tensor]:
    if increments[0].is_cpu or torch.compiler.is_compiling():
        return [total + increment for total, increment in zip(state, increments, strict=True)]
    return torch_internals.add_in_one_launch(state, increments)


class MeanLoss(Metric):
    """A float64 NLL sum and its denominator, named as in torchmetrics' `Perplexity` so that its saved state loads."""

    is_differentiable = True
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    total_log_probs: Tensor  # despite its name, the positive sum of the NLLs
    count: Tensor  # the denominator: a number of tokens, sequences or bytes

    def __init__(self, settings: str, **metric_kwargs: Any) -> None:
        # With the cache, ranks that had no update would skip the collective and deadlock the others.
        super().__init__(**{**metric_kwargs, "compute_with_cache": False})
        torch_internals.require_attributes(
            "torchmetrics", self, "_update_count", "_forward_cache", "_is_synced", "_defaults", "_apply"
        )
        self._is_in_forward = False
        self._wrap_update_and_compute()
        # A third state counts the batches that were dropped for an invalid value. Its name contains the settings,
        # because MetricCollection shares state between members whose states have equal names and, after the first
        # update, equal values. Members of another class or settings could diverge later.
        self._faults_name = f"bad_batches({settings})"
        if self._is_subclass:
            self._faults_name += f" of {type(self).__qualname__}"
        for name in self._state_names:
            self.add_state(name, torch.zeros((), dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")
        self._move_state(self.device)
        self._checked_preds = False

    @property
    def _state_names(self) -> tuple[str, ...]:
        return "total_log_probs", "count", self._faults_name

    @property
    def _is_subclass(self) -> bool:
        return type(self).__module__ != __name__

    @property
    def _settings_name(self) -> str:
        """The name of the third state, without the name of a subclass."""
        return self._faults_name[: self._faults_name.index(")") + 1]

    def _add_losses(self, losses: TokenLosses, average: Average = "token") -> None:
        increments = [*losses.compute_sums(average)]
        if losses.error_flags:
            increments.append(losses.combine_error_flags(increments[0].device).double())
        self._add_to_state(increments)

    def _add_to_state(self, increments: Sequence[Tensor]) -> None:
        """Add to the first two states, or to all three."""
        names = self._state_names[: len(increments)]
        # Update out of place: the state may be an inference tensor, or memory shared with other ranks.
        with get_state_lock():
            state = [getattr(self, name) for name in names]
            # `forward` starts from the defaults, to which nothing needs to be added.
            is_empty = not torch.compiler.is_compiling() and state[0] is self._defaults[names[0]]
            totals = increments if is_empty else _add_pairwise(state, increments)
            self._set_attributes(dict(zip(names, totals, strict=True)))

    def _check_accelerator_input(self, preds: Tensor | None) -> None:
        """Reject graph capture, and probabilities in the first batch. Checking every batch would stall the device."""
        if torch.compiler.is_compiling():
            return
        transfer.check_not_capturing()
        if not self._checked_preds and isinstance(preds, Tensor) and not (preds.is_cpu or preds.is_meta):
            if checks.looks_like_probabilities(checks.as_logits(preds)):
                raise ValueError(checks.PROBABILITIES_MESSAGE)
            self._checked_preds = True

    def _get_sums(self) -> Sums:
        return Sums(nll=self.total_log_probs, tokens=self.count)

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._wrap_update_and_compute()

    def _wrap_update_and_compute(self) -> None:
        """Replace the wrappers that torchmetrics puts around `update` and `compute`."""
        update = type(self).update.__get__(self)
        compute = type(self).compute.__get__(self)

        @functools.wraps(update)
        def update_and_count(*args: Any, **kwargs: Any) -> None:
            """Count the update only if it does not raise."""
            with torch.set_grad_enabled(self._is_in_forward):
                update(*args, **kwargs)
            self._increment_update_count()

        @functools.wraps(compute)
        def compute_and_check() -> Any:
            """Raise for deferred validation errors on every rank, and only after the state is unsynced."""
            if not self.update_called:
                message = f"The ``compute`` method of {type(self).__name__} was called before ``update``."
                rank_zero_warn(message, PerplexityWarning)
            should_sync = self.dist_sync_on_step if self._is_in_forward else self.sync_on_compute
            if should_sync and dist.is_initialized() and dist.get_backend(self.process_group) == "nccl":
                self._move_to_nccl_device()
            with self.sync_context(self.dist_sync_fn, should_sync=should_sync, should_unsync=not self._is_in_forward):
                dropped_count = int(getattr(self, self._faults_name))
                value = compute()
            if dropped_count:
                setattr(self, self._faults_name, torch.zeros_like(self.count))
                raise ValueError(
                    f"{dropped_count} batch(es) contained a target outside the vocabulary, a mask value other than 0 "
                    "or 1, a negative NLL or token count, probabilities as `preds`, or a soft target that does not "
                    "sum to 1. They were dropped, so call `compute` again for the result of the other batches. To "
                    "find the invalid value, run the same input on the CPU without torch.compile."
                )
            return value

        vars(self).update(update=update_and_count, compute=compute_and_check)

    def _move_to_nccl_device(self) -> None:
        """NCCL cannot gather the CPU state of a metric that was never moved, or of a rank that had no update."""
        group: Any = self.process_group or dist.group.WORLD
        device = group.bound_device_id or torch.device("cuda")
        self._set_attributes({name: getattr(self, name).to(device) for name in self._state_names})

    def _increment_update_count(self) -> None:
        if torch.compiler.is_compiling():
            names = self._state_names
            state = _copy_outside_cuda_graphs(torch.stack([getattr(self, name).detach() for name in names]))
            # Reading `_update_count` would cause a recompilation at every step.
            self._set_attributes({"_update_count": 1, **dict(zip(names, state, strict=True))})
        else:
            with _STATE_LOCK:
                self._set_attributes({"_update_count": self._update_count + 1})

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, and return the differentiable value of that batch alone."""
        has_other_states = len(self._defaults) > len(self._state_names)
        if self.dist_sync_on_step or self._is_synced or has_other_states:
            forward = self._forward_with_torchmetrics
        else:
            forward = self._forward_without_sync
        with get_state_lock():  # both implementations temporarily replace the state
            value = forward(*args, **kwargs)
        self._set_attributes({"_forward_cache": value.detach() if isinstance(value, Tensor) else value})
        return value

    def _forward_with_torchmetrics(self, *args: Any, **kwargs: Any) -> Any:
        saved_attributes = dict(self.__dict__)
        self._is_in_forward = True
        try:
            return super().forward(*args, **kwargs)
        except BaseException:
            self._set_attributes(saved_attributes)  # torchmetrics would leave the state reset and syncing disabled
            raise
        finally:
            self._is_in_forward = False

    def _forward_without_sync(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result of torchmetrics' `forward` without its state copies or a device sync."""
        names = self._state_names
        state: Sequence[Tensor] = [getattr(self, name) for name in names]
        # Allocating zeros costs launches, but a subclass may modify them in place.
        can_use_defaults = not self._is_subclass and not torch.compiler.is_compiling()
        zeros = self._defaults if can_use_defaults else {name: torch.zeros_like(getattr(self, name)) for name in names}
        self._set_attributes(zeros)
        try:
            type(self).update(self, *args, **kwargs)
            value = type(self).compute(self)
            state = _add_pairwise(state, [getattr(self, name).detach() for name in names])
        finally:
            self._set_attributes(dict(zip(names, state, strict=True)))
        self._increment_update_count()
        return value

    def _set_attributes(self, values: dict[str, Any]) -> None:
        """Bypass `Module.__setattr__`, which costs as much as a small batch, unless torch.compile must trace it."""
        if torch.compiler.is_compiling():
            for name, value in values.items():
                setattr(self, name, value)
        else:
            self.__dict__.update(values)

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        if isinstance(incoming_state, MeanLoss) and incoming_state._settings_name != self._settings_name:
            raise ValueError(
                f"Expected `incoming_state` to have the state `{self._settings_name}`, but it has "
                f"`{incoming_state._settings_name}`. Construct both metrics with the same settings to merge them."
            )
        if isinstance(incoming_state, MeanLoss) and isinstance(incoming_state, type(self)):
            dropped_count = getattr(incoming_state, incoming_state._faults_name)
            incoming_state = {**incoming_state.metric_state, self._faults_name: dropped_count}
        elif isinstance(incoming_state, dict):
            incoming_state = {self._faults_name: 0, **incoming_state}
        super().merge_state(incoming_state)
        self._increment_update_count()

    @override
    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot `val`, or the current value, on `ax`, and return the matplotlib figure and axes."""
        return plot.plot_single_or_multi_val(
            self.compute() if val is None else val,
            ax=ax,
            higher_is_better=self.higher_is_better,
            lower_bound=self.plot_lower_bound,
            name=type(self).__name__,
        )

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Apply a parent module's device change to the state, but never its dtype change."""
        super()._apply(fn, exclude_state=(*exclude_state, *self._state_names))
        self._move_state(self.device)
        return self

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Validate here, because torchmetrics pops its state from `state_dict` before any pre-hook runs."""
        if prefix + self._settings_name in state_dict:  # saved by a parent class, or by a subclass before 0.4.0
            state_dict[prefix + self._faults_name] = state_dict.pop(prefix + self._settings_name)
        for name in self._state_names:
            total = float(state_dict.get(prefix + name, 0))
            if is_negative_sum(total):
                raise ValueError(f"The saved `{prefix}{name}` must be non-negative, but got {total:.6g}.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._move_state(self.device)

    def _move_state(self, device: torch.device) -> None:
        can_hold_state = device.type != "meta" and checks.supports_float64(device)
        state_device = device if can_hold_state else "cpu"
        for name in self._state_names:
            self._defaults[name] = torch.zeros((), dtype=torch.float64, device=state_device)
            setattr(self, name, getattr(self, name).to(state_device, torch.float64))


class _MeanTargetNll(MeanLoss):
    """The mean NLL of the targets. `denominator` describes what the NLL sum is divided by."""

    def __init__(
        self, ignore_index: int | None, shift: bool, average: Average, denominator: str, **kwargs: Any
    ) -> None:
        checks.check_selection(ignore_index, shift)
        checks.check_choice("average", average, "token", "sequence")
        super().__init__(f"ignore_index={ignore_index}, shift={shift}, per {denominator}", **kwargs)
        self.ignore_index = ignore_index
        self.shift = shift
        self.average = average

    @override
    def update(
        self,
        preds: Tensor | None = None,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        nll: Tensor | None = None,
        mean_nll: Tensor | float | None = None,
        tokens: Tensor | int | None = None,
    ) -> None:
        """Add a batch as `preds` and `target`, as `nll`, or as `mean_nll` and `tokens`.

        Args:
            preds: Logits or log-probabilities, [..., vocab_size].
            target: Token ids [...], or probabilities of the same shape as `preds`. Optional with `nll`.
            mask: 1 for each target to score, [...].
            attention_mask: 1 for each position that is not padding, [...].
            nll: Per-token negative log-likelihoods in nats, [...].
            mean_nll: The mean negative log-likelihood of the batch, in nats.
            tokens: The number of tokens that `mean_nll` averages over.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If an argument has an invalid shape or value. On an accelerator or under torch.compile, a batch
                with an invalid value is dropped, and `compute` raises instead.
        """
        self._check_accelerator_input(preds)
        if self._sums_tokens and nll is None and mean_nll is None and tokens is None:
            totals = sum_logit_losses(preds, target, mask, attention_mask, self.ignore_index, self.shift)
            if totals is not None:
                self._add_to_state(totals.unbind()[: 2 if totals.is_cpu else 3])  # on a CPU, an error has raised
                return
        inputs = {"preds": preds, "target": target, "nll": nll, "mean_nll": mean_nll, "tokens": tokens}
        losses = score_batch(None, self.ignore_index, self.shift, **inputs, mask=mask, attention_mask=attention_mask)
        self._add_losses(self._apply_weights(losses), self.average)

    @property
    def _sums_tokens(self) -> bool:
        """Whether the denominator is the plain token count."""
        return self.average == "token" and not isinstance(self, BitsPerByte)

    def _apply_weights(self, losses: TokenLosses) -> TokenLosses:
        return losses


class CrossEntropy(_MeanTargetNll):
    """The mean negative log-likelihood of the scored tokens, over all batches and ranks.

    Args:
        ignore_index: The target id that is not scored, or None.
        unit: "nats" or "bits".
        shift: Whether position t is scored against target t + 1.
        average: "token" to weight all tokens equally, or "sequence" to average the means of the sequences.
        **metric_kwargs: The options of `torchmetrics.Metric`.

    >>> import torch
    >>> metric = CrossEntropy()
    >>> metric.update(nll=torch.tensor([1.0]))
    >>> metric.update(mean_nll=3.0, tokens=3)
    >>> metric.compute()
    tensor(2.5000)
    """

    def __init__(
        self,
        ignore_index: int | None = -100,
        *,
        unit: Unit = "nats",
        shift: bool = False,
        average: Average = "token",
        **metric_kwargs: Any,
    ) -> None:
        checks.check_choice("unit", unit, *NATS_PER_UNIT)
        super().__init__(ignore_index, shift, average, denominator=average, **metric_kwargs)
        self.unit = unit

    @override
    def compute(self) -> Tensor:
        return self._get_sums().compute_cross_entropy(self.unit).float()


class Perplexity(_MeanTargetNll):
    """The exponential of `CrossEntropy` in nats. It takes the same arguments, except `unit`.

    >>> import torch
    >>> Perplexity()(torch.zeros(1, 3, 8), torch.tensor([[2, 5, -100]]))
    tensor(8.)
    """

    def __init__(
        self, ignore_index: int | None = -100, *, shift: bool = False, average: Average = "token", **metric_kwargs: Any
    ) -> None:
        super().__init__(ignore_index, shift, average, denominator=average, **metric_kwargs)

    @override
    def compute(self) -> Tensor:
        return self._get_sums().compute_perplexity().float()


class BitsPerByte(_MeanTargetNll):
    """The negative log-likelihood of the scored tokens in bits, divided by their length in bytes.

    Args:
        token_bytes: The length in bytes of each token id, [vocab_size]. See `token_byte_lengths`.
        ignore_index: The target id that is not scored, or None.
        shift: Whether position t is scored against target t + 1.
        **metric_kwargs: The options of `torchmetrics.Metric`.

    >>> import torch
    >>> BitsPerByte([0, 1, 2, 3])(torch.zeros(3, 4), torch.tensor([0, 1, 3]))
    tensor(1.)
    """

    token_bytes: Tensor

    def __init__(
        self,
        token_bytes: Tensor | Sequence[int],
        ignore_index: int | None = -100,
        *,
        shift: bool = False,
        **metric_kwargs: Any,
    ) -> None:
        table = checks.as_byte_table(token_bytes)
        denominator = f"byte of table {zlib.crc32(table.numpy().data)}"
        super().__init__(ignore_index, shift, average="token", denominator=denominator, **metric_kwargs)
        self.token_bytes = table  # not a buffer, which `to_empty` and `type` would corrupt

    @override
    def _apply_weights(self, losses: TokenLosses) -> TokenLosses:
        self.token_bytes = checks.move_to_device(self.token_bytes, losses.nll.device)
        return losses.weight_by_bytes(self.token_bytes)

    @override
    def compute(self) -> Tensor:
        return Sums(nll_of_bytes=self.total_log_probs, bytes=self.count).compute_bits_per_byte().float()


class Entropy(MeanLoss):
    """The entropy of the predicted distribution, averaged over tokens.

    Args:
        ignore_index: The id in `target` whose positions are skipped, or None.
        unit: "nats" or "bits".
        **metric_kwargs: The options of `torchmetrics.Metric`.

    >>> import torch
    >>> Entropy(unit="bits")(torch.zeros(5, 2))
    tensor(1.)
    """

    higher_is_better = None  # type: ignore[assignment]
    ignore_index: int | None = -100  # pickles from before 0.4.0 lack the instance attribute

    def __init__(self, ignore_index: int | None = -100, *, unit: Unit = "nats", **metric_kwargs: Any) -> None:
        checks.check_selection(ignore_index, shift=False)
        checks.check_choice("unit", unit, *NATS_PER_UNIT)
        settings = "entropy" if ignore_index == -100 else f"entropy, ignore_index={ignore_index}"
        super().__init__(settings, **metric_kwargs)
        self.ignore_index = ignore_index
        self.unit = unit

    @override
    def update(self, preds: Tensor, mask: Tensor | None = None, *, target: Tensor | None = None) -> None:
        """Add a batch of predictions.

        Args:
            preds: Logits or log-probabilities, [..., vocab_size].
            mask: 1 for each position to include, [...].
            target: Token ids [...]. The positions that hold `ignore_index` are skipped.
        """
        self._check_accelerator_input(preds)
        self._add_losses(score_batch("entropy", self.ignore_index, False, preds=preds, mask=mask, target=target))

    @override
    def compute(self) -> Tensor:
        return self._get_sums().compute_cross_entropy(self.unit).float()
