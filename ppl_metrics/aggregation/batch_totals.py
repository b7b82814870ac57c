"""The totals of one token batch: sums overall and per dataloader, group and position bucket, and sequence records."""

import hashlib
import logging
import math
from dataclasses import replace

import numpy as np

from ppl_metrics.aggregation.metric_states import MetricState
from ppl_metrics.aggregation.sequence_file import SequenceRecord
from ppl_metrics.aggregation.totals import ALL, Totals, WorstSequence
from ppl_metrics.aggregation.user_metrics import SequenceTokens, UserMetric
from ppl_metrics.data.prompts import get_context
from ppl_metrics.data.token_batch import FloatArray, IntArray, Label, TokenBatch, TokenLabels, TokenPositions
from ppl_metrics.data.update_inputs import make_missing_positions_diagnostic
from ppl_metrics.utilities.compute import Sums
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import (
    LOADER_KEYS,
    NON_FINITE,
    BatchId,
    Diagnostic,
    format_option_name,
    make_option_diagnostic,
)

TokenColumns = dict[str, FloatArray]  # [tokens] arrays, keyed by the field of `Sums` that they add to

_MIXED_LOADERS_DIAGNOSTIC = Diagnostic(
    code=LOADER_KEYS,
    message=(
        "A batch combines several dataloaders, and its tokens cannot be attributed to them, so per-dataloader metrics "
        "are not reported. Return `logits` or `nll` with a `target` derived from the batch's tensors."
    ),
    invalidates=LOADER_KEYS,
)


def compute_batch_totals(batch: TokenBatch, batch_id: BatchId, options: Options, baseline: float = 0.0) -> Totals:
    diagnostics = [*batch.diagnostics, *_diagnose_missing_inputs(batch, options)]
    columns = {"nll": batch.nll}
    if batch.correct is not None:
        columns["correct"] = batch.correct
    if batch.entropy is not None:
        columns["entropy"] = batch.entropy
    if options.token_bytes is not None and batch.ids is not None:
        byte_lengths = options.token_bytes.numpy()
        if batch.ids.max(initial=0) < len(byte_lengths):
            columns["bytes"] = byte_lengths[batch.ids]
            columns["nll_of_bytes"] = np.where(columns["bytes"] > 0, batch.nll, 0.0)
        else:
            message = f"The target id {batch.ids.max()} is outside `token_bytes`, which has length {len(byte_lengths)}."
            diagnostics.append(make_option_diagnostic("token_bytes", message))

    sums = _compute_sums(batch, columns, options)
    mean_nll = sums[ALL].nll / batch.token_count if batch.token_count else -math.inf
    if batch.token_count and not math.isfinite(mean_nll):
        diagnostics.append(Diagnostic(code=NON_FINITE, message=str(mean_nll)))

    num_classes = frozenset(
        [(info.loader_name, batch.num_classes) for info in batch.sampler_infos if batch.num_classes is not None]
    )
    totals = Totals(sums, {"batches": 1}, num_classes=num_classes, max_batch_nll=mean_nll, worst_limit=options.worst)
    if batch.token_positions is not None and options.keeps_sequence_records:
        sequences = SequenceView(batch, batch.token_positions)
        totals = replace(totals, worst=sequences.find_worst(options.worst, batch_id, baseline))
        if options.keep_sequences and batch.ids is not None:
            totals = replace(totals, record_chunks=(sequences.make_records(),))
    if batch.token_positions is not None and options.token_metrics and batch.token_count:
        tokens = SequenceView(batch, batch.token_positions).get_sorted_tokens()
        totals = replace(totals, metric_states=_compute_metric_states(tokens, options.token_metrics, diagnostics))
    if diagnostics:
        totals = totals.with_diagnostics(diagnostic._replace(batch_id=batch_id) for diagnostic in diagnostics)
    return totals


def _compute_metric_states(
    tokens: SequenceTokens, metrics: list[UserMetric], diagnostics: list[Diagnostic]
) -> dict[str, MetricState]:
    """Return the state of each metric by name, and append to `diagnostics` for each one that raises."""
    states = {}
    for metric in metrics:
        try:
            states[metric.name] = metric.compute_state(tokens)
        except Exception as error:
            logging.getLogger(__name__).debug("Failed to update the metric %r.", metric.name, exc_info=True)
            diagnostics.append(metric.make_diagnostic(f"its `update` failed ({type(error).__name__}: {error})."))
    return states


def _diagnose_missing_inputs(batch: TokenBatch, options: Options) -> list[Diagnostic]:
    diagnostics: list[Diagnostic] = []
    if batch.token_positions is None:
        diagnostics += map(make_missing_positions_diagnostic, options.sequence_options)
        if len(batch.sampler_infos) > 1:
            diagnostics.append(_MIXED_LOADERS_DIAGNOSTIC)
    if batch.correct is None and batch.entropy is None:
        for option in options.logit_metrics:
            message = f"`{option}` needs logits and target ids. Return `logits` and `target`."
            diagnostics.append(make_option_diagnostic(option, message))
    if batch.ids is None:
        for option in ("token_bytes", "keep_sequences"):
            if option in options.enabled_options:
                message = f"{format_option_name(option)} needs the id of each token. Return the `target` too."
                diagnostics.append(make_option_diagnostic(option, message))
    return diagnostics


def _compute_sums(batch: TokenBatch, columns: TokenColumns, options: Options) -> dict[str, Sums]:
    overall = Sums(
        tokens=float(batch.token_count), **{name: float(np.add.reduce(column)) for name, column in columns.items()}
    )
    token_positions = batch.token_positions
    sequence = None
    if token_positions is not None and options.interval:
        sequence = token_positions.sequence
        overall = _sum_by_key(np.zeros_like(sequence), [ALL], columns, sequence).get(ALL, overall)
    sums = {ALL: overall}

    loader_keys = [
        f"loader/{sampler_info.loader_name}" for sampler_info in batch.sampler_infos if sampler_info.loader_name
    ]
    if len(loader_keys) == 1:
        sums[loader_keys[0]] = overall
    if token_positions is None:
        return sums
    if len(loader_keys) > 1:
        sums |= _sum_by_key(token_positions.sub_batch[token_positions.sequence], loader_keys, columns, sequence)
    if options.by_position:
        sums |= _sum_by_position(token_positions, batch.nll)
    if batch.groups is not None:
        group_keys = [None if name is None else f"group/{name}" for name in batch.groups.names]
        sums |= _sum_by_key(batch.groups.codes, group_keys, columns, sequence)
    return sums


def _sum_by_position(token_positions: TokenPositions, nll: FloatArray) -> dict[str, Sums]:
    """Sum `nll` over the position buckets 1, 2-3, 4-7, and so on."""
    bucket = np.frexp(token_positions.position)[1].astype(np.int64) - 1
    keys = [f"position/{2**power}-{2 ** (power + 1) - 1}" for power in range(bucket.max(initial=0) + 1)]
    return _sum_by_key(bucket, keys, {"nll": nll}, sequence=None)


def _sum_by_key(
    index: IntArray, keys: list[str] | list[str | None], columns: TokenColumns, sequence: IntArray | None
) -> dict[str, Sums]:
    """Add token t to `keys[index[t]]`. If `sequence` [tokens] is passed, include the confidence interval's sums."""
    table: dict[str, FloatArray | IntArray] = {
        name: np.bincount(index, column, len(keys)) for name, column in columns.items()
    }
    table["tokens"] = np.bincount(index, minlength=len(keys))
    if sequence is not None:
        # The sampling unit of the confidence interval is a (sequence, key) pair.
        units, token_unit = np.unique(sequence * len(keys) + index, return_inverse=True)
        unit_key = units % len(keys)
        nll = np.bincount(token_unit, columns["nll"])
        tokens = np.bincount(token_unit)
        table["sequences"] = np.bincount(unit_key, minlength=len(keys))
        table["nll_squared"] = np.bincount(unit_key, nll * nll, len(keys))
        table["nll_times_tokens"] = np.bincount(unit_key, nll * tokens, len(keys))
        table["tokens_squared"] = np.bincount(unit_key, tokens * tokens, len(keys))

    zeros = np.zeros(len(keys))
    rows = np.array([table.get(name, zeros) for name in Sums._fields]).T.tolist()
    sums: dict[str, Sums] = {}
    for key, row in zip(keys, map(Sums._make, rows), strict=True):
        if key is not None and row.tokens:
            sums[key] = sums[key].merge(row) if key in sums else row  # the labels 1 and "1" share a key
    return sums


class SequenceView:
    """Per-sequence access to a token batch, by the indices in `TokenPositions.sequence`."""

    def __init__(self, batch: TokenBatch, token_positions: TokenPositions) -> None:
        self._batch = batch
        self._positions = token_positions
        self._order = np.lexsort((token_positions.position, token_positions.sequence))
        self._lengths = np.bincount(token_positions.sequence, minlength=len(token_positions.row))
        self._ends = self._lengths.cumsum()
        self._total_nll = np.bincount(token_positions.sequence, batch.nll, len(token_positions.row))
        self._scored_sequences = np.flatnonzero(self._lengths)  # those with at least one scored token

    def get_sorted_tokens(self) -> SequenceTokens:
        ids = None if self._batch.ids is None else self._batch.ids[self._order]
        return SequenceTokens(self._batch.nll[self._order], ids, self._lengths[self._scored_sequences])

    def compute_target_digest(self, sequence: int) -> str:
        """Hash the scored ids. Like the context digest, the result is independent of batching, padding and rank."""
        assert self._batch.ids is not None
        return _compute_digest(self._batch.ids[self._get_token_indices(sequence)])

    def compute_context_digest(self, sequence: int) -> str | None:
        """Hash the context ids, or return None if they are unknown."""
        context = get_context(self._positions, sequence, self._get_token_indices(sequence))
        return None if context is None else _compute_digest(context.ids)

    def find_worst(self, count: int, batch_id: BatchId, baseline: float) -> tuple[WorstSequence, ...]:
        means = self._total_nll[self._scored_sequences] / self._lengths[self._scored_sequences]
        descending_order = np.argsort(-np.where(np.isfinite(means), means, np.inf), kind="stable")
        selected = self._scored_sequences[descending_order[:count]].tolist()
        return tuple(self._make_worst_sequence(sequence, batch_id, baseline) for sequence in selected)

    def make_records(self) -> list[SequenceRecord]:
        return [self._make_record(sequence) for sequence in self._scored_sequences.tolist()]

    def _make_record(self, sequence: int) -> SequenceRecord:
        group = self._get_label(self._batch.groups, sequence)
        if self._batch.groups is None:
            group = self._get_loader_name(sequence) or None
        return SequenceRecord(
            id=self.compute_target_digest(sequence),
            tokens=int(self._lengths[sequence]),
            nll=float(self._total_nll[sequence]),
            group=group,
            context=self.compute_context_digest(sequence),
            sample_id=self._get_label(self._batch.sample_ids, sequence),
        )

    def _make_worst_sequence(self, sequence: int, batch_id: BatchId, baseline: float) -> WorstSequence:
        batch = self._batch
        token_indices = self._get_token_indices(sequence)
        context = get_context(self._positions, sequence, token_indices)
        return WorstSequence(
            step=batch_id.step,
            rank=batch_id.rank,
            batch_idx=batch_id.batch_idx,
            row=int(self._positions.row[sequence]),
            group=self._get_label(batch.groups, sequence),
            tokens=len(token_indices),
            nll=float(self._total_nll[sequence]) / len(token_indices),
            target=None if batch.ids is None else batch.ids[token_indices].tolist(),
            token_nll=batch.nll[token_indices].tolist(),
            loader=self._get_loader_name(sequence),
            sample_id=self._get_label(batch.sample_ids, sequence),
            prompt=None if context is None else context.prompt.tolist(),
            baseline=baseline,
        )

    def _get_token_indices(self, sequence: int) -> IntArray:
        """Return the indices of the sequence's tokens in the batch, sorted by position."""
        end = self._ends[sequence]
        return self._order[end - self._lengths[sequence] : end]

    def _get_loader_name(self, sequence: int) -> str:
        return self._batch.sampler_infos[int(self._positions.sub_batch[sequence])].loader_name

    def _get_label(self, labels: TokenLabels | None, sequence: int) -> Label:
        """Return the label of the sequence's first token."""
        if labels is None:
            return None
        return labels.names[int(labels.codes[self._get_token_indices(sequence)[0]])]


def _compute_digest(ids: IntArray) -> str:
    return hashlib.blake2b(ids.astype("<i8").tobytes(), digest_size=12).hexdigest()
