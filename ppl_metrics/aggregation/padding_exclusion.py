"""Exclude unmasked padding, also from the batches that were accumulated before it was detected.

A batch is accumulated immediately, without the padding that is known by then. If one of its rows ends in an id that
may yet prove to be padding, or not to be, its tokens are retained in a journal. When the result of the detection
changes, the journal is replayed. It has a bounded size, and a change that it no longer covers invalidates the metrics.
"""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ppl_metrics.aggregation.batch_totals import compute_batch_totals
from ppl_metrics.aggregation.padding_detection import Candidate, CandidateTokens, PaddingDetector, PaddingStatistics
from ppl_metrics.aggregation.totals import Totals
from ppl_metrics.data.token_batch import FUSED_PADDING_MESSAGE, TokenBatch
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import (
    LOADER_KEYS,
    POOLED_KEYS,
    BatchId,
    Diagnostic,
    UnsupportedStepError,
    make_batch_diagnostic,
    make_option_diagnostic,
)

logger = logging.getLogger(__name__)

MAX_JOURNAL_LENGTH = 1024  # entries
MIN_RETAINED_BATCHES = 16
MAX_RETAINED_BATCHES = 256
MAX_RETAINED_TOKENS = 1 << 18  # unless there are fewer than `MIN_RETAINED_BATCHES`

_EXCLUDED_KEY = re.compile(r"excluded (left|right) padding (\d{1,7}) of (.*)", re.DOTALL)

PaddingSet = frozenset[Candidate]


class ScoredBatch(NamedTuple):
    """A batch that still contains its unmasked padding, with the other arguments of `compute_batch_totals`."""

    batch: TokenBatch
    batch_id: BatchId
    baseline: float
    candidates: CandidateTokens


@dataclass(eq=False)
class JournalEntry:
    """One addition to a rank's local totals."""

    previous: Totals  # the local totals before it
    totals: Totals
    scored: ScoredBatch | None = None  # None if `totals` is final
    excluded: PaddingSet = frozenset()  # the candidates that `totals` excludes


Journal = deque[JournalEntry]
"""The latest additions to a rank's local totals, from the oldest one that is not final."""


def exclude_padding(batch: TokenBatch, candidates: CandidateTokens, padding: PaddingSet) -> TokenBatch:
    indices = [index for candidate in padding & candidates.keys() for index in candidates[candidate]]
    if not indices:
        return batch
    if batch.has_mean_only:
        raise UnsupportedStepError(FUSED_PADDING_MESSAGE)
    source_indices = np.arange(len(batch.nll)) if batch.source_indices is None else batch.source_indices
    return batch.select_tokens(~np.isin(source_indices, indices))


def replay_journal(totals: Totals, journal: Journal, padding: PaddingSet, options: Options) -> Totals:
    """Return the local `totals` as if `padding` had been known from the start of `journal`."""
    stale_entries = {
        entry for entry in journal if entry.scored and entry.excluded != padding & entry.scored.candidates.keys()
    }
    if not stale_entries:
        return totals
    totals = journal[0].previous
    for entry in journal:
        if entry.scored is None or entry not in stale_entries:
            totals = totals.merge(entry.totals)
            continue
        batch, batch_id, baseline, candidates = entry.scored
        try:
            batch = exclude_padding(batch, candidates, padding)
            totals = totals.merge(compute_batch_totals(batch, batch_id, options, baseline))
        except Exception as error:
            logger.debug("The retained batch %s was rejected.", batch_id, exc_info=True)
            totals = totals.merge(make_rejected_batch_totals(error, batch_id))
    return totals


def make_rejected_batch_totals(error: Exception, batch_id: BatchId) -> Totals:
    """Return the totals of a rejected batch: a count and a diagnostic."""
    return Totals(counts={"unread_batches": 1}).with_diagnostics([make_batch_diagnostic(error, batch_id)])


@dataclass
class PaddingTracker:
    """One rank's detectors, its retained batches, and a record of what it can no longer revise."""

    _detectors: dict[str, PaddingDetector] = field(default_factory=dict)  # keyed by dataloader name
    _retained: dict[JournalEntry, Journal] = field(default_factory=dict)  # oldest first
    _retained_token_count: int = 0
    _reported: PaddingSet = frozenset()
    _final_scored: set[Candidate] = field(default_factory=set)
    _final_excluded: set[Candidate] = field(default_factory=set)

    def _get_detector(self, loader: str) -> PaddingDetector:
        if loader not in self._detectors:
            self._detectors[loader] = PaddingDetector(loader)
        return self._detectors[loader]

    def add_confirmed(self, padding: Iterable[Candidate]) -> None:
        for loader, side, token_id in padding:
            self._get_detector(loader).add_confirmed(side, token_id)

    def find_candidates(self, batch: TokenBatch) -> CandidateTokens:
        """Add the evidence of `batch`, and return its tokens that may be padding."""
        candidates: CandidateTokens = {}
        detector = self._get_detector(batch.sampler_infos[0].loader_name if len(batch.sampler_infos) == 1 else "")
        for side, token_id in batch.masked_padding:
            detector.add_confirmed(side, token_id)
        for rows in batch.target_rows:
            detector.add_rows(rows, candidates)
        batch.target_rows = []  # they reference the tensors of the input batch
        return candidates

    def find_padding(self) -> PaddingSet:
        return frozenset().union(*(detector.find_padding() for detector in self._detectors.values()))

    # The journal

    def record(self, journal: Journal, entry: JournalEntry) -> None:
        """Append `entry` to `journal`, and release old batches to keep within the limits."""
        journal.append(entry)
        if entry.scored is not None:
            self._retained[entry] = journal
            self._retained_token_count += entry.scored.batch.token_count
            final = [item for item in entry.scored.candidates if self._detectors[item.loader].is_final(item)]
            self.finalize(final, entry.excluded)
            if len(final) == len(entry.scored.candidates):
                self._release_entry(entry)
        while journal and (len(journal) > MAX_JOURNAL_LENGTH or not self._is_revisable(journal[0])):
            self._release_entry(journal.popleft())
        while len(self._retained) > MAX_RETAINED_BATCHES or (
            len(self._retained) > MIN_RETAINED_BATCHES and self._retained_token_count > MAX_RETAINED_TOKENS
        ):
            unlikely_entries = (item for item in self._retained if not any(self._iterate_likely(item)))
            self._release_entry(next(unlikely_entries, next(iter(self._retained))))

    def _is_revisable(self, entry: JournalEntry) -> bool:
        if entry.scored is None or entry.excluded:
            return entry.scored is not None
        return not all(self._detectors[item.loader].is_refuted(item) for item in entry.scored.candidates)

    def _iterate_likely(self, entry: JournalEntry) -> Iterator[Candidate]:
        candidates = () if entry.scored is None else entry.scored.candidates
        return (item for item in candidates if self._detectors[item.loader].is_likely(item))

    def _release_entry(self, entry: JournalEntry) -> None:
        journal = self._retained.pop(entry, None)
        if journal is None or entry.scored is None:
            return
        self._retained_token_count -= entry.scored.batch.token_count
        self.finalize(entry.scored.candidates, entry.excluded)
        entry.scored = None
        while journal and journal[0].scored is None:
            journal.popleft()

    def release_journal(self, journal: Journal, padding: PaddingSet) -> None:
        """Drop a journal whose last replay excluded `padding`."""
        for entry in list(journal):
            if entry.scored is not None:
                entry.excluded = padding & entry.scored.candidates.keys()
                self._release_entry(entry)

    def finalize(self, candidates: Iterable[Candidate], excluded: PaddingSet) -> None:
        """Record that tokens of `candidates` have entered the totals in a way that cannot be revised."""
        for candidate in candidates:
            (self._final_excluded if candidate in excluded else self._final_scored).add(candidate)

    # Syncs, merges and checkpoints

    def get_local_evidence(self) -> dict[str, PaddingStatistics]:
        return {loader: detector.get_local_evidence() for loader, detector in self._detectors.items()}

    def merge_evidence(self, evidence: list[dict[str, PaddingStatistics]], is_counted: list[bool]) -> None:
        """Adopt the `evidence` of all ranks. The rows of a rank that is not counted are those of a replica."""
        for loader in set().union(*evidence):
            self._get_detector(loader).merge_evidence(
                [
                    items[loader] if counted else replace(items[loader], row_count=0, target_count=0, runs={})
                    for items, counted in zip(evidence, is_counted, strict=True)
                    if loader in items
                ]
            )

    def merge(self, other: "PaddingTracker") -> None:
        for loader, detector in other._detectors.items():
            self._get_detector(loader).merge_detector(detector)
        self._final_scored |= other._final_scored
        self._final_excluded |= other._final_excluded

    def diagnose_conflicts(self, padding: PaddingSet, counts: Mapping[str, float]) -> list[Diagnostic]:
        """Return errors if totals that cannot be revised, such as those with these `counts`, contradict `padding`."""
        conflicts = (padding & self._final_scored) | (self._final_excluded - padding)
        conflicts |= {item for item in padding if _make_count_key("scored", item) in counts}
        if not conflicts:
            return []
        token_id = min(conflicts).token_id
        message = (
            f"Expected the first rows to show whether token id {token_id} is padding, but only later rows did, and the "
            "earlier ones can no longer be corrected. The metrics are omitted. Pass "
            f"`ignore_index={token_id}` to exclude this id, or `ignore_index=None` to count it."
        )
        return [
            make_option_diagnostic("ignore_index", message),
            *map(make_option_diagnostic, (POOLED_KEYS, LOADER_KEYS)),
        ]

    def diagnose_change(self, padding: PaddingSet, has_masked_padding: bool) -> list[Diagnostic]:
        """Return a warning for each id that is now padding, or is no longer. A mask has its own warning."""
        previous = self._reported
        if has_masked_padding:
            self._reported &= padding
        else:
            self._reported = frozenset(item for item in padding if self._detectors[item.loader].has_runs(item))
        return _make_warnings(*({item.token_id for item in items} for items in (previous, self._reported)))

    def clear_conflicts(self, padding: PaddingSet) -> None:
        self._final_scored -= padding
        self._final_excluded &= padding

    def find_likely(self, journals: Iterable[Journal]) -> set[Candidate]:
        return {item for journal in journals for entry in journal for item in self._iterate_likely(entry)}


def encode_padding(excluded: Iterable[Candidate], scored: Iterable[Candidate]) -> dict[str, float]:
    """Return the `Totals.counts` that tell a resumed run how the totals of a checkpoint treat each candidate."""
    keys = [_make_count_key("excluded", item) for item in excluded]
    return dict.fromkeys(sorted(keys + [_make_count_key("scored", item) for item in scored]), 1)


def _make_count_key(treatment: str, candidate: Candidate) -> str:
    return f"{treatment} {candidate.side} padding {candidate.token_id} of {candidate.loader}"


def decode_padding(counts: Mapping[str, float]) -> list[Candidate]:
    """Return the `excluded` argument of `encode_padding`."""
    matches = filter(None, map(_EXCLUDED_KEY.fullmatch, counts))
    return [Candidate(match[3], "left" if match[1] == "left" else "right", int(match[2])) for match in matches]


def _make_warnings(previous_ids: set[int], pad_ids: set[int]) -> list[Diagnostic]:
    diagnostics = []
    for token_id in sorted(pad_ids - previous_ids):
        message = (
            f"The loss scores token id {token_id}, which occurs only in runs at the ends of rows, so it is padding. It "
            "is excluded from the metrics, which therefore differ from the loss. To exclude it from the loss too, set "
            "those labels to -100. To count it, pass `ignore_index=None`."
        )
        diagnostics.append(Diagnostic(f"unmasked padding {token_id}", message))
    for token_id in sorted(previous_ids - pad_ids):
        message = (
            f"Token id {token_id} was excluded as padding, but has now occurred inside a row, so it is counted. If it "
            f"is padding, set those labels to -100 or pass `ignore_index={token_id}`."
        )
        diagnostics.append(Diagnostic(f"not padding {token_id}", message))
    return diagnostics
