"""Accumulate rank-local totals and reduce them across ranks."""

import functools
import itertools
import logging
import math
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ppl_metrics.aggregation.batch_totals import compute_batch_totals
from ppl_metrics.aggregation.deduplication import (
    ReplicaDigests,
    ReplicaRole,
    assign_replica_roles,
    check_duplicates_are_locatable,
    drop_duplicates_by_index,
    drop_matched_duplicates,
    get_original_digests,
    get_sample_counts,
    invalidate_sequence_options,
)
from ppl_metrics.aggregation.distributed import CheckpointRendezvous, RankGroup
from ppl_metrics.aggregation.padding_detection import Candidate
from ppl_metrics.aggregation.padding_exclusion import (
    Journal,
    JournalEntry,
    PaddingSet,
    PaddingTracker,
    ScoredBatch,
    decode_padding,
    encode_padding,
    exclude_padding,
    make_rejected_batch_totals,
    replay_journal,
)
from ppl_metrics.aggregation.results import Summary
from ppl_metrics.aggregation.totals import Totals
from ppl_metrics.data.token_batch import MASKED_PADDING, TokenBatch
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import BatchId, UnsupportedStepError

__all__ = ["Accumulator", "make_rejected_batch_totals"]

logger = logging.getLogger(__name__)

BASELINE_DECAY = 0.9  # per batch
MAX_SYNC_RECORDS = 64


class LoaderPass(NamedTuple):
    """One full iteration over one dataloader."""

    loader: str
    pass_number: int


OriginalDigests = dict[tuple[LoaderPass, int | None], list[str]]
"""The digests of the samples in a pass's first batch, keyed by the pass and the sampler's rank."""


class DeferredBatch(NamedTuple):
    """A batch whose duplicates can only be identified with the digests of the other ranks' first batches."""

    scored: ScoredBatch
    passes: dict[int, LoaderPass]  # keyed by the index of each sub-batch that still contains duplicates


@dataclass
class SyncHeader:
    """The small part of a local state that is all-gathered before the totals are reduced."""

    originals: OriginalDigests = field(default_factory=dict)
    digests: ReplicaDigests = field(default_factory=ReplicaDigests)


@dataclass
class LocalState:
    """The data that one rank has accumulated since the last sync."""

    totals: Totals = field(default_factory=Totals)
    deferred_batches: list[DeferredBatch] = field(default_factory=list)
    header: SyncHeader = field(default_factory=SyncHeader)
    journal: Journal = field(default_factory=deque)
    merged_states: list["LocalState"] = field(default_factory=list)  # of other meters, which have none of their own
    padding: PaddingSet = frozenset()  # to exclude from `deferred_batches` in a checkpoint

    def flatten(self) -> list["LocalState"]:
        return [self, *self.merged_states]

    def get_headers(self) -> list[SyncHeader]:
        return [state.header for state in self.flatten()]

    def copy(self) -> "LocalState":
        """Return an independent copy without the merged states."""
        header = replace(self.header, originals=dict(self.header.originals))
        deferred_batches = [item._replace(passes=dict(item.passes)) for item in self.deferred_batches]
        return LocalState(self.totals, deferred_batches, header, deque(map(replace, self.journal)))

    def iterate_candidates(self) -> Iterator[Candidate]:
        """Yield the possible padding of the batches whose tokens are retained."""
        for state in self.flatten():
            for scored in (
                *(entry.scored for entry in state.journal),
                *(item.scored for item in state.deferred_batches),
            ):
                yield from () if scored is None else scored.candidates


class ReductionPlan(NamedTuple):
    """What the headers of all ranks determine about one local state."""

    role: ReplicaRole
    originals: OriginalDigests


class SyncRecord(NamedTuple):
    """A completed sync, which is replayed if unmasked padding is detected later."""

    state: LocalState
    plans: list[ReductionPlan]
    previous_summary: Summary
    summary: Summary


class Accumulator:
    """Accumulate batches in `local_state`. `sync_ranks` moves the local states of all ranks into `summary`."""

    def __init__(self, options: Options, is_distributed: bool, is_training: bool) -> None:
        self.options = options
        self._is_training = is_training
        self._needs_baseline = is_training and options.worst > 0
        prefix = "meter" if is_distributed else "local meter"
        self.rendezvous: CheckpointRendezvous[LocalState] = CheckpointRendezvous(prefix)
        self._padding = PaddingTracker()
        self.reset()

    def reset(self) -> None:
        self.summary = Summary(self.options)
        self.local_state = LocalState()
        self.step_count = 0
        self.baseline: float | None = None  # an exponential moving average of this rank's batch losses
        self._passes: dict[str, LoaderPass] = {}  # each dataloader's current pass
        self._last_batch_idx: dict[str, int] = {}  # keyed by dataloader name
        self._originals: OriginalDigests = {}
        self._num_classes: dict[str, int] = {}  # keyed by dataloader name
        self._syncs: list[SyncRecord] = []  # the latest, oldest first
        self._synced_padding: PaddingSet = frozenset()  # what `summary` excludes
        # The evidence starts anew, so that an evaluation that repeats the same rows has the same result each time.
        padding, self._padding = self._padding.find_padding(), PaddingTracker()
        self._padding.add_confirmed(padding)
        self._has_batches = False
        self._has_masked_padding = False
        self.rendezvous.invalidate_state(new_generation=True)

    def add_batch(self, batch: TokenBatch, batch_id: BatchId, is_strict: bool, is_distributed: bool) -> Totals:
        """Accumulate `batch` and return its totals. If `is_strict`, raise any new error and accumulate nothing."""
        self._check_num_classes(batch, is_strict)
        if not self._has_batches:  # `summary` may have been restored from a checkpoint
            self._padding.add_confirmed(decode_padding(self.summary.epoch.counts))
            self._has_batches = True
        candidates = self._padding.find_candidates(batch) if batch.target_rows or batch.masked_padding else {}
        if candidates and any(info.duplicate_count or info.has_unknown_duplicates for info in batch.sampler_infos):
            batch.source_indices = np.arange(len(batch.nll))
        input_batch = batch
        unresolved_indices = []
        for index, sampler_info in enumerate(input_batch.sampler_infos):
            if sampler_info.scattered_duplicate_count and not self._is_training:
                check_duplicates_are_locatable(sampler_info)
            deduplicated = drop_duplicates_by_index(batch, index) if sampler_info.duplicate_count else batch
            if deduplicated is None or sampler_info.has_unknown_duplicates:
                unresolved_indices.append(index)
            else:
                batch = deduplicated

        excluded = self._padding.find_padding() & candidates.keys() if candidates else frozenset()
        unpadded = exclude_padding(batch, candidates, excluded) if excluded else batch
        baseline, next_baseline = self._compute_baselines(unpadded) if self._needs_baseline else (0.0, None)
        totals = compute_batch_totals(unpadded, batch_id, self.options, baseline)
        merged = self.local_state.totals.merge(totals)
        if is_strict and merged.diagnostics:
            for error in merged.errors:
                if error not in self.local_state.totals.errors:
                    raise UnsupportedStepError(error.message)

        self.rendezvous.invalidate_state()
        scored = ScoredBatch(batch, batch_id, baseline, candidates)
        if not unresolved_indices:
            if candidates or self.local_state.journal:
                self._record_in_journal(totals, scored if candidates else None, excluded)
            self.local_state.totals = merged
        self.baseline = next_baseline
        self._record_sampler_infos(input_batch)
        if unresolved_indices:
            passes = {index: self._passes[input_batch.sampler_infos[index].loader_name] for index in unresolved_indices}
            # Only the last batch of a pass is padded, but prefetching makes earlier ones appear to be the last.
            for previous in self.local_state.deferred_batches[-1:]:
                for index, _ in previous.passes.items() & passes.items():
                    del previous.passes[index]
            self.local_state.deferred_batches.append(DeferredBatch(scored, passes))
        if is_distributed:
            self.local_state.header.digests = self.local_state.header.digests.add_batch(input_batch, batch_id.rank)
        return totals

    def _compute_baselines(self, batch: TokenBatch) -> tuple[float, float | None]:
        """Return the baseline losses of this batch and of the next.

        Without a baseline, the worst sequences of any run would be those from the start of training.
        """
        finite_nll = batch.nll[np.isfinite(batch.nll)]
        if not len(finite_nll):
            return self.baseline or 0.0, self.baseline
        mean = float(finite_nll.mean())
        baseline = mean if self.baseline is None else self.baseline
        return baseline, BASELINE_DECAY * baseline + (1 - BASELINE_DECAY) * mean

    def _record_sampler_infos(self, batch: TokenBatch) -> None:
        if batch.num_classes is not None:
            self._num_classes[batch.sampler_infos[0].loader_name] = batch.num_classes
        for index, sampler_info in enumerate(batch.sampler_infos):
            if sampler_info.batch_idx is None:
                continue
            loader = sampler_info.loader_name
            # Detect a new pass by a non-increasing index, because one rank may have skipped batch 0.
            if sampler_info.batch_idx <= self._last_batch_idx.get(loader, math.inf):
                previous_pass = self._passes.get(loader)
                self._passes[loader] = LoaderPass(loader, 1 if previous_pass is None else previous_pass.pass_number + 1)
            self._last_batch_idx[loader] = sampler_info.batch_idx
            if sampler_info.has_duplicated_samples:
                digests = get_original_digests(batch, index)
                self.local_state.header.originals[self._passes[loader], sampler_info.rank] = digests
            if sampler_info.dataset_size:
                self.add_totals(Totals(counts=get_sample_counts(sampler_info)))

    def _check_num_classes(self, batch: TokenBatch, is_strict: bool) -> None:
        loader = batch.sampler_infos[0].loader_name
        expected = self._num_classes.get(loader)
        if batch.num_classes is None or expected is None or batch.num_classes == expected:
            return
        if batch.num_classes > expected and not is_strict:
            # The earlier batches may belong to another task, such as tagging, so invalidate their metrics too.
            self.add_totals(Totals(num_classes=frozenset([(loader, batch.num_classes)])))
        raise UnsupportedStepError(
            f"Expected a loss over {expected:,} classes, as in earlier steps, but found {batch.num_classes:,}. Pass an "
            "`extract` that returns None for batches of the other task, and `logits` and `target` for the rest."
        )

    def add_totals(self, totals: Totals) -> None:
        self.rendezvous.invalidate_state()
        if self.local_state.journal:
            self._record_in_journal(totals, None, frozenset())
        self.local_state.totals = self.local_state.totals.merge(totals)

    def _record_in_journal(self, added: Totals, scored: ScoredBatch | None, excluded: PaddingSet) -> None:
        """Record `added`, which has not yet been merged into the local totals."""
        state = self.local_state
        self._padding.record(state.journal, JournalEntry(state.totals, added, scored, excluded))

    def merge(self, other: "Accumulator") -> None:
        """Add the totals of `other`. Its local state stays separate, because it may have different replicas."""
        self.rendezvous.invalidate_state()
        self.summary = self.summary.add_totals(other.summary.epoch)
        self._padding.merge(other._padding)
        while self._syncs:
            self._release_oldest_sync()
        for sync in other._syncs:
            self._padding.finalize(sync.state.iterate_candidates(), other._synced_padding)

        merged_states = [state.copy() for state in other.local_state.flatten()]
        merged_states[0].header.originals = other._merge_originals([merged_states[0].header], other._originals)
        self.local_state.merged_states += merged_states

    def sync_ranks(self, ranks: RankGroup) -> Totals:
        """Reduce and return the totals that all ranks accumulated since the last sync. Every rank must call it."""
        local_state = self.local_state
        payloads = ranks.all_gather((local_state.get_headers(), self._padding.get_local_evidence(), uuid.uuid4().hex))
        plans = self._make_plans([headers for headers, _, _ in payloads])
        is_counted = [any(plan.role.is_counted for plan in rank_plans) for rank_plans in plans]
        self._padding.merge_evidence([evidence for _, evidence, _ in payloads], is_counted)
        self._originals = plans[ranks.rank][0].originals

        padding = self._padding.find_padding()
        diagnostics = self._padding.diagnose_conflicts(padding, self.summary.epoch.counts)
        if diagnostics:  # they invalidate this epoch only
            self._padding.clear_conflicts(padding)
        if padding != self._synced_padding:
            self.summary, self._syncs = self._replay_syncs(ranks, padding)
            self._synced_padding = padding
        totals = self._finalize_totals(local_state, plans[ranks.rank], padding)
        new_totals = ranks.all_reduce(totals.with_diagnostics(diagnostics) if diagnostics else totals)
        self._has_masked_padding |= MASKED_PADDING in new_totals.diagnostics
        if warnings := self._padding.diagnose_change(padding, self._has_masked_padding):
            new_totals = new_totals.with_diagnostics(warnings)

        self.local_state = LocalState()
        previous_summary, self.summary = self.summary, self.summary.add_totals(new_totals)
        self._syncs.append(SyncRecord(local_state, plans[ranks.rank], previous_summary, self.summary))
        if len(self._syncs) > MAX_SYNC_RECORDS:
            self._release_oldest_sync()
        self.rendezvous.invalidate_state(new_generation=True)
        self.rendezvous.set_shared_name(name=payloads[0][-1])
        # Discard the digests of completed passes, which have no duplicates left.
        self._originals = {
            (loader_pass, rank): digests
            for (loader_pass, rank), digests in self._originals.items()
            if loader_pass >= self._passes.get(loader_pass.loader, loader_pass)
        }
        return new_totals

    def _replay_syncs(self, ranks: RankGroup, padding: PaddingSet) -> tuple[Summary, list[SyncRecord]]:
        """Return `summary` and the sync records as if `padding` had been known. Every rank must call it."""
        summary, syncs = self.summary, list[SyncRecord]()
        if not self._syncs:
            return summary, syncs
        rank_totals = ranks.all_gather([self._finalize_totals(sync.state, sync.plans, padding) for sync in self._syncs])
        summary = stale_summary = self._syncs[0].previous_summary
        for sync, totals in zip(self._syncs, zip(*rank_totals, strict=True), strict=True):
            previous_summary = _apply_scope_resets(summary, stale_summary, sync.previous_summary)
            summary = previous_summary.add_totals(functools.reduce(Totals.merge, totals))
            syncs.append(SyncRecord(sync.state, sync.plans, previous_summary, summary))
            stale_summary = sync.summary
        return _apply_scope_resets(summary, stale_summary, self.summary), syncs

    def _release_oldest_sync(self) -> None:
        state = self._syncs.pop(0).state
        self._padding.finalize(state.iterate_candidates(), self._synced_padding)
        self._padding.release_journal(state.journal, self._synced_padding)

    def gather_checkpoint_summary(self, ranks: RankGroup) -> tuple[Summary, bool]:
        """Return `summary` plus the local states of the saving ranks, and whether all saved. No totals are modified."""
        summary, padding = self.summary, self._padding.find_padding()
        synced_padding = self._synced_padding
        if ranks.world_size == 1 and padding != synced_padding:
            summary, synced_padding = self._replay_syncs(ranks, padding)[0], padding
        scored = self._padding.find_likely(state.journal for state in self.local_state.flatten()) - padding
        scored |= self._padding.find_likely(sync.state.journal for sync in self._syncs) - synced_padding
        notes = Totals(counts=encode_padding(padding, scored))
        notes = notes.with_diagnostics(self._padding.diagnose_conflicts(padding, summary.epoch.counts))

        local_state, *merged_states = (self._apply_padding(state, padding) for state in self.local_state.flatten())
        local_state.totals, local_state.merged_states = local_state.totals.merge(notes), merged_states
        if ranks.world_size == 1:
            return summary.add_totals(self.reduce_states([local_state])), True
        new_totals, is_complete = self.rendezvous.gather_states(local_state, self.reduce_states, ranks)
        return summary.add_totals(new_totals), is_complete

    def _apply_padding(self, state: LocalState, padding: PaddingSet) -> LocalState:
        """Return `state` without its merged states, and without its journal, which is too large to send."""
        totals = replay_journal(state.totals, state.journal, padding, self.options)
        return LocalState(totals, state.deferred_batches, state.header, padding=padding)

    def reduce_states(self, local_states: list[LocalState]) -> Totals:
        """Compute the result of `sync_ranks` on one rank, from the local states of all ranks."""
        plans = self._make_plans([local_state.get_headers() for local_state in local_states])
        totals = Totals()
        for local_state, rank_plans in zip(local_states, plans, strict=True):
            totals = totals.merge(self._finalize_totals(local_state, rank_plans, local_state.padding))
        return totals

    def _make_plans(self, rank_headers: list[list[SyncHeader]]) -> list[list[ReductionPlan]]:
        """Return each rank's plans. A merged state is compared with those that the other ranks merged in its turn."""
        plans: list[list[ReductionPlan]] = [[] for _ in rank_headers]
        for index, headers in enumerate(itertools.zip_longest(*rank_headers, fillvalue=SyncHeader())):
            originals = self._merge_originals(headers, {} if index else self._originals)
            roles = assign_replica_roles([header.digests for header in headers])
            for rank_plans, role in zip(plans, roles, strict=True):
                rank_plans.append(ReductionPlan(role, originals))
        return plans

    @staticmethod
    def _merge_originals(headers: Iterable[SyncHeader], synced: OriginalDigests) -> OriginalDigests:
        originals = dict(synced)
        for header in headers:
            for key, digests in header.originals.items():
                originals[key] = originals.get(key, []) + digests  # replicas may each hold a shard of a sample
        return originals

    def _finalize_totals(self, local_state: LocalState, plans: list[ReductionPlan], padding: PaddingSet) -> Totals:
        """Return a local state's totals including its deferred batches. Never raise: other ranks may be waiting."""
        state_totals = []
        for state, (role, originals) in zip(local_state.flatten(), plans, strict=False):
            if not role.is_counted:
                continue
            totals = replay_journal(state.totals, state.journal, padding, self.options)
            for deferred in state.deferred_batches:
                try:
                    totals = totals.merge(self._compute_deferred_totals(deferred, originals, padding))
                except Exception as error:
                    logger.debug("The deferred batch %s was rejected.", deferred.scored.batch_id, exc_info=True)
                    totals = totals.merge(make_rejected_batch_totals(error, deferred.scored.batch_id))
            state_totals.append(invalidate_sequence_options(totals, self.options) if role.has_partial_rows else totals)
        return functools.reduce(Totals.merge, state_totals) if state_totals else Totals()

    def _compute_deferred_totals(
        self, deferred: DeferredBatch, originals: OriginalDigests, padding: PaddingSet
    ) -> Totals:
        batch, batch_id, baseline, candidates = deferred.scored
        for index, loader_pass in deferred.passes.items():
            pass_originals = {key[1]: digests for key, digests in originals.items() if key[0] == loader_pass}
            batch = drop_matched_duplicates(batch, index, pass_originals)
        return compute_batch_totals(exclude_padding(batch, candidates, padding), batch_id, self.options, baseline)


def _apply_scope_resets(summary: Summary, before: Summary, after: Summary) -> Summary:
    """Return `summary` with each scope that an adapter replaced between `before` and `after`, as at a new epoch."""
    names = [name for name in ("epoch", "log_window", "run") if getattr(before, name) is not getattr(after, name)]
    return replace(summary, **{name: getattr(after, name) for name in names})
