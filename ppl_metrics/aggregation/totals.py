"""`Totals`, the immutable and mergeable value that a meter accumulates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ppl_metrics.aggregation.metric_states import Chunks, MetricState, concat_chunks, merge_states
from ppl_metrics.aggregation.sequence_file import SequenceRecord
from ppl_metrics.data.token_batch import Label
from ppl_metrics.utilities.compute import Sums
from ppl_metrics.utilities.exceptions import Diagnostic, make_option_diagnostic

MAX_GROUPS = 1000
TOO_MANY_GROUPS = "too many groups"  # a diagnostic code

ALL = "all/"
"""The key of the overall sums. Keys are "kind/name", and the other kinds are "loader", "group" and "position"."""


class WorstSequence(NamedTuple):
    """A sequence with a high loss, and its location in the run.

    Attributes:
        step: The step at which the sequence was scored.
        rank: The rank that scored it.
        batch_idx: The index of its batch.
        row: Its row in that batch.
        group: Its `group_by` label, or None.
        tokens: The number of scored tokens.
        nll: Their mean negative log-likelihood, in nats.
        target: Their ids, or None if the step or the checkpoint did not provide them.
        token_nll: The negative log-likelihood of each token, or None if the checkpoint did not provide it.
        loader: The name of its dataloader, or "" if there is only one.
        sample_id: Its `sample_id` label, or None.
        prompt: The sample's unscored input ids, or None if they are unknown.
        baseline: In training, the moving average of the loss over the preceding steps, in nats.
    """

    step: int
    rank: int
    batch_idx: int
    row: int
    group: Label
    tokens: int
    nll: float
    target: list[int] | None
    token_nll: list[float] | None
    loader: str = ""
    sample_id: Label = None
    prompt: list[int] | None = None
    baseline: float = 0.0


@dataclass(frozen=True)
class Totals:
    """Accumulated statistics. `merge` is associative and commutative, and `Totals()` is its identity element."""

    sums: Mapping[str, Sums] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)  # keyed by "batches", "unread_batches", etc.
    diagnostics: Mapping[str, Diagnostic] = field(default_factory=dict)  # keyed by code
    num_classes: frozenset[tuple[str, int]] = frozenset()  # (dataloader name, number of classes) pairs
    max_batch_nll: float = -math.inf  # the highest mean loss of any batch
    worst: tuple[WorstSequence, ...] = ()
    worst_limit: int = 0
    record_chunks: Chunks[SequenceRecord] = ()  # one record per sequence
    metric_states: Mapping[str, MetricState] = field(default_factory=dict)  # keyed by the names in `metrics`

    @property
    def overall(self) -> Sums:
        return self.sums.get(ALL, Sums())

    @property
    def errors(self) -> list[Diagnostic]:
        errors = [diagnostic for diagnostic in self.diagnostics.values() if diagnostic.is_error and diagnostic.message]
        return sorted(errors, key=lambda diagnostic: diagnostic.batch_id)

    def is_invalid(self, name: str) -> bool:
        """Return whether a diagnostic invalidates `name`, which is an option or a constant such as `LOADER_KEYS`."""
        return any(diagnostic.invalidates == name for diagnostic in self.diagnostics.values())

    def with_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> "Totals":
        return replace(self, diagnostics=_keep_earliest_per_code([*self.diagnostics.values(), *diagnostics]))

    def invalidate_options(self, options: Iterable[str]) -> "Totals":
        return self.with_diagnostics(map(make_option_diagnostic, options))

    def merge(self, other: "Totals") -> "Totals":
        sums = dict(self.sums)
        for key, row in other.sums.items():
            sums[key] = sums[key].merge(row) if key in sums else row
        counts = dict(self.counts)
        for name, count in other.counts.items():
            counts[name] = counts.get(name, 0) + count
        worst_limit = max(self.worst_limit, other.worst_limit)
        diagnostics = self.diagnostics
        if other.diagnostics:
            diagnostics = _keep_earliest_per_code([*diagnostics.values(), *other.diagnostics.values()])
        metric_states = {**self.metric_states}
        for name, state in other.metric_states.items():
            metric_states[name] = merge_states(metric_states[name], state) if name in metric_states else state
        merged = Totals(
            sums=sums,
            counts=counts,
            diagnostics=diagnostics,
            num_classes=self.num_classes | other.num_classes,
            # `max` keeps a NaN only if it comes first.
            max_batch_nll=math.nan if math.isnan(other.max_batch_nll) else max(self.max_batch_nll, other.max_batch_nll),
            worst=select_worst(self.worst + other.worst, worst_limit) if other.worst else self.worst,
            worst_limit=worst_limit,
            record_chunks=concat_chunks(self.record_chunks, other.record_chunks)
            if other.record_chunks
            else self.record_chunks,
            metric_states=metric_states,
        )
        return merged._enforce_group_limit() if len(sums) > MAX_GROUPS else merged

    def _enforce_group_limit(self) -> "Totals":
        groups = [key for key in self.sums if key.startswith("group/")]
        if len(groups) <= MAX_GROUPS:
            return self
        example = groups[-1].removeprefix("group/")
        message = (
            f"`group_by` returned more than {MAX_GROUPS:,} groups, such as {example!r}, so it is likely a sample id. "
            "Group by a property that many sequences share, such as their domain."
        )
        other_sums = {key: row for key, row in self.sums.items() if not key.startswith("group/")}
        diagnostic = Diagnostic(TOO_MANY_GROUPS, message, invalidates="group_by")
        return replace(self, sums=other_sums).with_diagnostics([diagnostic])


EMPTY_TOTALS = Totals()


def select_worst(sequences: Iterable[WorstSequence], count: int) -> tuple[WorstSequence, ...]:
    """Return the top `count` sequences: non-finite first, then by `nll - baseline` descending, then the earliest."""

    def get_sort_key(sequence: WorstSequence) -> tuple[float, ...]:
        excess = sequence.nll - sequence.baseline if math.isfinite(sequence.nll) else math.inf
        return -excess, sequence.step, sequence.batch_idx, sequence.rank, sequence.row

    return tuple(sorted(sequences, key=get_sort_key)[:count])


def _keep_earliest_per_code(diagnostics: list[Diagnostic]) -> dict[str, Diagnostic]:
    """Return the earliest diagnostic of each code, preferring those that have a message."""
    by_code: dict[str, Diagnostic] = {}
    for diagnostic in sorted(diagnostics, key=lambda diagnostic: (not diagnostic.message, diagnostic.batch_id)):
        by_code.setdefault(diagnostic.code, diagnostic)
    return by_code
