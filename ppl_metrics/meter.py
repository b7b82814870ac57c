"""`PerplexityMeter`, which custom training loops use directly and the callback and the trainer wrap."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from types import FrameType
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import plot

from ppl_metrics.aggregation.accumulator import Accumulator, make_rejected_batch_totals
from ppl_metrics.aggregation.distributed import RankGroup
from ppl_metrics.aggregation.results import Summary, compute_metrics, to_metric_tensor
from ppl_metrics.aggregation.serialization import (
    MeterState,
    check_accumulation_settings,
    decode_state,
    deserialize_meter_state,
    serialize_meter_state,
)
from ppl_metrics.aggregation.state_encoding import encode_state
from ppl_metrics.aggregation.totals import EMPTY_TOTALS, Totals, WorstSequence
from ppl_metrics.aggregation.user_metrics import prepare_metrics
from ppl_metrics.analysis.step_context import CaptureState, Step, StepContext
from ppl_metrics.data.batch import LoaderCollection
from ppl_metrics.data.token_batch import PendingBatch
from ppl_metrics.data.update_inputs import score_update_inputs
from ppl_metrics.metrics import get_state_lock, set_update_count
from ppl_metrics.tracing.module_tracker import has_teacher
from ppl_metrics.utilities import checks, torch_internals
from ppl_metrics.utilities.checks import Stage, Unit
from ppl_metrics.utilities.config import LabelSource, Options
from ppl_metrics.utilities.exceptions import (
    BatchId,
    Diagnostic,
    PerplexityWarning,
    ReportOnceFilter,
    UnsupportedStepError,
    make_batch_diagnostic,
)

__all__ = ["PerplexityMeter"]

_HAS_DISTRIBUTED = dist.is_available()  # a property of the torch build
# A model's step evicts the analysis code from the CPU's caches, so analyzing steps in groups is several times faster.
ANALYSIS_INTERVAL = 16  # steps


class PerplexityMeter(Metric):
    """Accumulate exact perplexity and its breakdowns over batches and ranks.

    >>> meter = PerplexityMeter()
    >>> ids = torch.tensor([[3, 1, 2]])
    >>> with meter.watch(ids):
    ...     loss = torch.nn.functional.cross_entropy(torch.zeros(2, 4), ids[0, 1:])
    >>> {key: round(value.item(), 3) for key, value in meter.compute().items()}
    {'ppl': 4.0, 'ce': 1.386, 'tokens': 2.0}

    Args:
        metrics: More torchmetrics by name, whose `update` takes `nll`, `target` or `mask` of shape [sequences, time].
            Copies of them receive the counted tokens. The names "ppl" and "ce" replace the default metrics.
        ignore_index: A target ID to exclude, in addition to the `ignore_index` of a traced loss call.
        shift: Whether `update` scores the logits at position t against the target at t + 1. `watch` never needs it.
        unit: "nats" or "bits", for cross-entropy and entropy.
        token_bytes: The length in bytes of each token ID, for bits per byte.
        group_by: A batch key, or a function of the batch, that gives a group label per row, document or token.
        interval: The confidence level, such as 0.95, of a confidence interval for perplexity.
        by_position: Whether to compute cross-entropy by position in the sequence, in power-of-two buckets.
        loss_call: The index of the loss to use if a step has several, as listed in the `UnsupportedStepError`.
        accuracy: Whether to compute top-1 accuracy over the scored tokens.
        entropy: Whether to compute the mean entropy of the predicted distributions.
        worst: The number of sequences with the highest mean negative log-likelihood (NLL) to keep.
        sample_id: A batch key, or a function of the batch, that gives an ID per row or document, for sequence records.
        keep_sequences: Whether to keep a record of every sequence, for `save_sequences`.
        stage: "train", "val" or "test", set by trainer adapters. The meter then neither raises nor warns. It excludes
            and counts unsupported batches, and the adapter calls `pop_new_diagnostics`.
        **metric_kwargs: Arguments of `torchmetrics.Metric`, except `dist_sync_fn`.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    def __init__(
        self,
        *,
        metrics: Mapping[str, Metric] | MetricCollection | None = None,
        ignore_index: int | None = -100,
        shift: bool = False,
        unit: Unit = "nats",
        token_bytes: Sequence[int] | Tensor | None = None,
        group_by: LabelSource | None = None,
        interval: float | None = None,
        by_position: bool = False,
        loss_call: int | None = None,
        accuracy: bool = False,
        entropy: bool = False,
        worst: int = 0,
        sample_id: LabelSource | None = None,
        keep_sequences: bool = False,
        stage: Stage | None = None,
        **metric_kwargs: Any,
    ) -> None:
        checks.check_choice("dist_sync_fn", metric_kwargs.get("dist_sync_fn"), None)
        checks.check_choice("stage", stage, None, "train", "val", "test")
        super().__init__(**{**metric_kwargs, "compute_with_cache": False})
        self.stage = stage
        token_bytes = None if token_bytes is None else checks.as_byte_table(token_bytes)
        option_keys = {"bpb": token_bytes is not None, "accuracy": accuracy, "entropy": entropy}
        options = select_meter_options(locals())
        options["metrics"] = prepare_metrics(metrics, option_keys)
        self.options = Options(**options)
        self._accumulator = Accumulator(self.options, is_distributed=self.sync_on_compute, is_training=stage == "train")
        self._pending_batches: deque[tuple[PendingBatch, BatchId]] = deque()  # host copies in flight, oldest first
        self._capture_states: dict[int | None, CaptureState] = {}  # by dataloader index
        self._loaders = LoaderCollection(None)
        self._report_filter = ReportOnceFilter()
        self._is_persistent = True
        self.register_load_state_dict_pre_hook(_allow_missing_state)  # type: ignore[no-untyped-call]
        self.reset()

    @override
    def reset(self) -> None:
        super().reset()
        self._pending_batches.clear()
        self._has_accepted_batch = False
        self._accumulator.reset()
        set_update_count(self, 1)  # a rank without batches must call `compute` too, without a torchmetrics warning

    # Adding batches

    @contextlib.contextmanager
    def watch(
        self, batch: object, loader: object = None, batch_idx: int | None = None, **step_fields: Any
    ) -> Iterator[Step]:
        """Trace the enclosed code, and add the loss that it computes on `batch`.

        Args:
            batch: The batch, as the dataloader yielded it.
            loader: The dataloader. If it is passed, samples that a distributed sampler duplicates are excluded.
            batch_idx: The index from `enumerate(loader)`. Required with `loader`.
            **step_fields: Other fields of the `Step` that is yielded, such as `model`.

        Raises:
            UnsupportedStepError: If exact metrics cannot be computed from the step. Nothing is added.
        """
        step = Step(batch, self._get_loader_collection(loader, batch_idx), batch_idx, **step_fields)
        if step.loader_idx not in self._capture_states:
            self._capture_states[step.loader_idx] = CaptureState(self.options, can_defer=self.stage is not None)
        with StepContext(self._capture_states[step.loader_idx], step) as context:
            yield step
        self._add_batch(context.send_to_host, step.global_step, step.batch_idx)

    @override
    def update(
        self,
        preds: Tensor | None = None,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        groups: object = None,
        attention_mask: Tensor | None = None,
        nll: Tensor | None = None,
        mean_nll: Tensor | float | None = None,
        tokens: Tensor | int | None = None,
    ) -> None:
        """Add a batch in any form that `Perplexity.update` accepts, with the batch dimension first.

        Args:
            preds: Logits of shape [batch, time, vocab_size].
            target: Token IDs of shape [batch, time], or probabilities with the shape of `preds`.
            mask: The positions to score, of shape [batch, time].
            groups: A group label per row or per token, such as `["wiki", "code"]`.
            attention_mask: 1 for each position that is not padding, of shape [batch, time].
            nll: Per-token negative log-likelihoods in nats, in place of `preds`.
            mean_nll: The mean negative log-likelihood of the batch in nats, in place of `preds` and `target`.
            tokens: The number of tokens that `mean_nll` averages over.
        """
        # The keywords are explicit, because `MetricCollection` passes all of its keywords to an `update(**kwargs)`.
        self._update(
            preds, target, mask, groups=groups, attention_mask=attention_mask, nll=nll, mean_nll=mean_nll, tokens=tokens
        )

    @override
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Add a batch as `update` does, and return the metrics of that batch alone."""
        totals = self._update(*args, blocking=True, **kwargs)
        if self.dist_sync_on_step:
            totals = self._get_rank_group(is_distributed=True).all_reduce(totals)
        return _to_tensors(compute_metrics(totals, self.options))

    def _update(
        self,
        preds: Tensor | None = None,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        groups: object = None,
        blocking: bool = False,
        **kwargs: Any,
    ) -> Totals:
        if unknown := sorted(kwargs.keys() - {"nll", "mean_nll", "tokens", "attention_mask"}):
            raise TypeError(f"`update` got an unexpected keyword argument {unknown[0]!r}.")
        arguments = {"preds": preds, "target": target, "mask": mask, **kwargs}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        with get_state_lock():
            is_first_step = not self._has_accepted_batch
            if is_first_step:
                _check_calling_wrapper()
            send_to_host = functools.partial(score_update_inputs, arguments, groups, self.options, is_first_step)
            return self._add_batch(send_to_host, blocking=blocking)

    def _get_loader_collection(self, loader: object, batch_idx: int | None) -> LoaderCollection:
        if isinstance(loader, LoaderCollection):
            return loader
        if loader is not None and batch_idx is None:
            raise ValueError("`loader` requires `batch_idx`, but got None. Pass the index from `enumerate(loader)`.")
        if loader is not self._loaders.loader_infos[0].source:
            self._loaders = LoaderCollection(loader, is_nested=False)
        return self._loaders

    def _add_batch(
        self,
        send_to_host: Callable[[], PendingBatch],
        step: int | None = None,
        batch_idx: int | None = None,
        blocking: bool = False,
    ) -> Totals:
        """Add a batch and return its totals, or empty totals if its host copy is still in flight."""
        step_count = self._accumulator.step_count
        batch_id = BatchId(
            step=step_count if step is None else step,
            batch_idx=step_count if batch_idx is None else batch_idx,
            rank=dist.get_rank() if _HAS_DISTRIBUTED and dist.is_initialized() else 0,
        )
        totals = EMPTY_TOTALS
        try:
            with torch_internals.disable_torch_function():
                pending = send_to_host()  # before the check, because it also releases the traced tensors
                if torch_internals.is_in_func_transform():
                    raise UnsupportedStepError(
                        "Expected readable tensors, but the meter runs inside a `torch.func` transform. Call it "
                        "outside, on the outputs of the transform."
                    )
                # Block on the first batch, so that an unsupported step fails immediately on an accelerator too. All
                # ranks must update their capture state at the same step, because scoring a DTensor runs a collective.
                blocking = blocking or step_count == 0 or (pending.affects_later_steps and self._is_distributed)
                is_deferred = pending.is_deferred
                is_ready = blocking or (not is_deferred and pending.copy.is_ready())
                if self._pending_batches and (is_ready or not is_deferred or step_count % ANALYSIS_INTERVAL == 0):
                    self._process_pending(blocking=is_ready)
                if is_ready:
                    totals = self._process_batch(pending, batch_id, is_strict=self.stage is None)
                else:
                    self._pending_batches.append((pending, batch_id))
        except Exception as error:
            if self.stage is not None:
                self._reject_batch(error, batch_id)
            elif isinstance(error, UnsupportedStepError):
                raise make_batch_diagnostic(error, batch_id).to_error("PerplexityMeter") from error.__cause__
            else:
                raise
        self._accumulator.step_count += 1
        if self.stage is None and self._accumulator.local_state.totals.diagnostics:
            self._emit_warnings(self._accumulator.local_state.totals)
        return totals

    def _process_pending(self, blocking: bool) -> None:
        """Process the batches whose host copy is complete, or all if `blocking`. Errors are recorded, not raised."""
        while self._pending_batches and (blocking or self._pending_batches[0][0].copy.is_ready()):
            pending, batch_id = self._pending_batches.popleft()
            try:
                self._process_batch(pending, batch_id, is_strict=False)
            except Exception as error:
                self._reject_batch(error, batch_id)

    def _process_batch(self, pending: PendingBatch, batch_id: BatchId, is_strict: bool) -> Totals:
        pending.copy.wait()
        batch = pending.read()
        if batch is None:
            self._accumulator.add_totals(Totals(counts={"skipped_batches": 1}))
            return EMPTY_TOTALS
        if not self._has_accepted_batch:  # `Module.__setattr__` is too slow to run at every step
            self._has_accepted_batch = True
        return self._accumulator.add_batch(batch, batch_id, is_strict, is_distributed=self._is_distributed)

    def _reject_batch(self, error: Exception, batch_id: BatchId) -> None:
        logging.getLogger(__name__).debug("Rejected %s.", batch_id, exc_info=error)
        self._accumulator.add_totals(make_rejected_batch_totals(error, batch_id))

    # Collective methods, which every rank must call.

    @override
    def compute(self) -> dict[str, Tensor]:
        """Return "ppl", "ce", "tokens" and the metrics of the enabled options, reduced across ranks."""
        _check_calling_wrapper()
        return _to_tensors(self.sync_ranks().compute_metrics())

    @override
    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot results of `compute`, without the token counts, and return the matplotlib figure and axes.

        Args:
            val: A result of `compute` or `forward`, one of its values, or a list of either. By default, `compute()`.
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """

        def drop_counts(result: Any) -> Any:
            if isinstance(result, Mapping):
                return {key: value for key, value in result.items() if key.partition("/")[0] != "tokens"}
            return [*map(drop_counts, result)] if isinstance(result, Sequence) else result

        values = drop_counts(self.compute() if val is None else val)
        return plot.plot_single_or_multi_val(values, ax=ax, name=type(self).__name__)

    def worst(self) -> list[WorstSequence]:
        """Return the sequences with the highest mean NLL across ranks. Non-finite values sort first."""
        return self.sync_ranks().worst

    def save_sequences(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence records of all ranks to `path` on rank 0, in the format that `compare` reads.

        Raises:
            ValueError: If `keep_sequences` is False, or if any sequence since the last `reset` has no record.
        """
        summary = self.sync_ranks()
        if not summary.has_all_sequences:
            raise ValueError(
                "`save_sequences` requires `PerplexityMeter(keep_sequences=True)`, and token IDs and complete rows for "
                "every batch since the last `reset`. Sequence records are not restored from saved state."
            )
        if self._get_rank_group(self.sync_on_compute).rank == 0:
            summary.write_sequences(Path(path), stage=self.stage, step=None)

    def sync_ranks(self) -> Summary:
        """Wait for the device and reduce all ranks into `summary`. Errors are raised only after the collective."""
        with torch_internals.disable_torch_function():
            self._process_pending(blocking=True)
            previous_errors = self.summary.epoch.errors
            new_totals = self._accumulator.sync_ranks(self._get_rank_group(self.sync_on_compute))
        if self.stage is None:
            # Errors deferred by asynchronous host copies are raised once, on every rank.
            for error in [*new_totals.errors, *self.summary.epoch.errors]:
                if error not in previous_errors:
                    raise error.to_error("PerplexityMeter")
            self._emit_warnings(self.summary.epoch)
        return self.summary

    @property
    def _is_distributed(self) -> bool:
        return self.sync_on_compute and bool(self.distributed_available_fn())

    def _get_rank_group(self, is_distributed: bool) -> RankGroup:
        if is_distributed and self.distributed_available_fn():
            return RankGroup.from_process_group(self.process_group)
        return RankGroup()

    # Adapter interface. These methods never block on the device or on another rank.

    @property
    def summary(self) -> Summary:
        """The totals of all ranks as of the last `sync_ranks`."""
        return self._accumulator.summary

    @property
    def loss_source(self) -> str | None:
        """A description of the loss call or returned mapping that was used for the first step."""
        return next(filter(None, (state.history.source_description for state in self._capture_states.values())), None)

    @staticmethod
    def has_teacher(model: torch.nn.Module) -> bool:
        """Return whether training excluded a teacher's loss in `model`. Later evaluations exclude it too."""
        return has_teacher(model)

    def start_epoch(self) -> None:
        """Reset the epoch totals, but not the logging window or the count of tokens seen."""
        self._accumulator.summary = replace(self.summary, epoch=Totals())

    def flush_log_window(self) -> dict[str, float]:
        """Return the metrics of the logging window, which ends at the last `sync_ranks`, and start a new window."""
        metrics = self.summary.compute_window_metrics()
        self._accumulator.summary = replace(self.summary, log_window=Totals())
        return metrics

    def pop_new_diagnostics(self) -> list[Diagnostic]:
        """Return the diagnostics whose codes have not been returned before.

        With several ranks, only `sync_ranks` adds diagnostics, so that all ranks take the same action.
        """
        diagnostics = self._pop_unreported(self.summary.epoch)
        if (
            self._accumulator.local_state.totals.diagnostics
            and self._get_rank_group(self.sync_on_compute).world_size == 1
        ):
            diagnostics += self._pop_unreported(self._accumulator.local_state.totals)
        return diagnostics

    def _pop_unreported(self, totals: Totals) -> list[Diagnostic]:
        diagnostics = totals.diagnostics.values()
        return [item for item in diagnostics if item.message and self._report_filter.mark_if_new(item.code)]

    def _emit_warnings(self, totals: Totals) -> None:
        for diagnostic in self._pop_unreported(totals):
            if not diagnostic.is_error:
                warnings.warn(f"PerplexityMeter: {diagnostic.format_warning()}", PerplexityWarning, stacklevel=1)

    # State

    def export_state(self, with_ids: bool = False, wait_for_ranks: bool = True) -> dict[str, Any]:
        """Return the state as plain containers, without a collective. It covers all ranks if all ranks call it."""
        with torch_internals.disable_torch_function():
            self._process_pending(blocking=True)
            summary, is_complete = self._accumulator.gather_checkpoint_summary(
                self._get_rank_group(self.sync_on_compute and wait_for_ranks)
            )
        return serialize_meter_state(
            MeterState(summary, is_complete, self._accumulator.step_count, self._accumulator.baseline), with_ids
        )

    def import_state(self, state: dict[str, Any] | Tensor | str) -> None:
        """Load the result of `export_state`, or its JSON. Invalid state raises `ValueError` and changes nothing."""
        loaded = deserialize_meter_state(decode_state(state), self.options, is_strict=self.stage is None)
        self.reset()
        self._accumulator.summary = loaded.summary
        self._accumulator.step_count = loaded.step_count
        self._accumulator.baseline = loaded.baseline
        if not loaded.is_complete and self._get_rank_group(self.sync_on_compute).rank == 0:
            warnings.warn(
                "PerplexityMeter: Some ranks were absent when this checkpoint was saved. It excludes the tokens that "
                "those ranks scored after the last logging step or `compute` call.",
                PerplexityWarning,
                stacklevel=1,
            )

    @override
    def get_extra_state(self) -> Tensor:
        if not self._is_persistent:
            return torch.zeros(0, dtype=torch.uint8, device="cpu")
        state = self.export_state()
        if not state["complete"]:
            warnings.warn(
                "PerplexityMeter: Not every rank called `state_dict`, so the state excludes the tokens that the other "
                "ranks added after the last `compute` call. Call `state_dict` on every rank.",
                PerplexityWarning,
                stacklevel=1,
            )
        return encode_state(state)

    @override
    def set_extra_state(self, state: Tensor | dict[str, Any] | None) -> None:
        if state is not None and len(state):
            self.import_state(state)

    @override
    def persistent(self, mode: bool = False) -> None:
        self._is_persistent = mode

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        other = incoming_state
        if not isinstance(other, PerplexityMeter) or other.options.enabled_options != self.options.enabled_options:
            raise ValueError("`incoming_state` must be a PerplexityMeter with the same options.")
        fingerprints, other_fingerprints = (
            {metric.name: metric.fingerprint for metric in meter.options.token_metrics} for meter in (self, other)
        )
        if fingerprints != other_fingerprints:
            raise ValueError(
                f"Expected `incoming_state` to have the `metrics` {fingerprints}, but got {other_fingerprints}."
            )
        check_accumulation_settings("`incoming_state`", other.options.accumulation_settings, self.options)
        other._process_pending(blocking=True)
        self._accumulator.merge(other._accumulator)

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Keep the totals, but drop the state that is specific to a model and its dataloader."""
        self._process_pending(blocking=True)
        return {**super().__getstate__(), "_capture_states": {}, "_loaders": LoaderCollection(None)}


def select_meter_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `arguments`, a constructor's `locals()`, that are fields of `Options`."""
    return {field.name: arguments[field.name] for field in fields(Options) if field.name in arguments}


def _check_calling_wrapper() -> None:
    """Raise if the caller is a torchmetrics wrapper that would fail obscurely or return a wrong value for a meter.

    A wrapper does not notify its base metric, so only the call stack identifies it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        class_name = frame.f_code.co_qualname.partition(".")[0]
        is_indirect = class_name in ("CompositionalMetric", "MetricCollection")  # the former is `meter["ppl"]`
        if is_indirect or package not in ("ppl_metrics", "torch", "torchmetrics"):
            return
        if frame.f_code.co_qualname == "MetricTracker.best_metric":
            raise TypeError(
                "`MetricTracker.best_metric` requires a tensor result, but that of a `PerplexityMeter` is a dict. "
                'Track one key, as in `MetricTracker(meter["ppl"], maximize=False)`, or use `compute_all`.'
            )
        if class_name in ("Running", "BootStrapper", "ClasswiseWrapper", "MinMaxMetric", "MultioutputWrapper"):
            raise TypeError(
                f"`{class_name}` requires a metric whose states and result are tensors, but got a `PerplexityMeter`, "
                "whose result is a dict. Wrap `Perplexity` or `CrossEntropy` instead."
            )
        frame = frame.f_back


def _allow_missing_state(meter: PerplexityMeter, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Allow loading a checkpoint that was saved before the meter was added to the model."""
    state_dict.setdefault(f"{prefix}_extra_state", None)


def _to_tensors(values: dict[str, float]) -> dict[str, Tensor]:
    return {key: to_metric_tensor(key, value) for key, value in values.items()}
