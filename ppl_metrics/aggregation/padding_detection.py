"""Detect padding that neither a mask nor the labels mark, from the runs of one id at the ends of the rows.

    7 3 9 0 0        0 0 7 3 9
    5 8 0 0 0        0 5 8 2 4
    2 4 6 1 0        0 0 0 6 1

An id is padding if it never occurs inside a row, and forms runs of different lengths at the same end of several rows.
In ordinary text, a run in a row with n other tokens is at a given end with a probability of 1 / (n + 1), so each run
adds log2(n + 1) bits of evidence. It is a sum over rows, and depends on neither the batch size nor the number of ranks.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ppl_metrics.data.token_batch import BoolArray, IntArray, Side, TargetRows

MIN_ROWS = 16
MIN_RUNS = 3
FREQUENT_FRACTION = 0.05  # of the targets
# The required evidence, calibrated on bytes and words of prose and source code, in rows of 4 to 256 targets.
BITS = 17
BITS_IF_FREQUENT = 9  # after `MIN_ROWS` rows
BITS_AT_BOTH_ENDS = 48
FINAL_RUNS = 256  # after this many runs, an occurrence inside a row is an ordinary token, such as an EOS
MAX_VOCAB_SIZE = 1 << 24


class Candidate(NamedTuple):
    """An id that may be the padding at one end of a dataloader's rows."""

    loader: str
    side: Side
    token_id: int


CandidateTokens = dict[Candidate, list[int]]
"""The indices of the tokens of a batch that are excluded if the candidate is padding."""


class RunStatistics(NamedTuple):
    """The runs of one candidate."""

    run_count: int = 0
    token_count: int = 0
    lengths: frozenset[int] = frozenset()  # the longest few
    full_row_margin: int = 0  # the runs of 2 or more tokens in full rows, minus those in other rows
    bits: float = 0.0

    def merge(self, other: "RunStatistics") -> "RunStatistics":
        return RunStatistics(
            self.run_count + other.run_count,
            self.token_count + other.token_count,
            frozenset(sorted(self.lengths | other.lengths)[-MIN_RUNS:]),
            self.full_row_margin + other.full_row_margin,
            self.bits + other.bits,
        )


_NO_RUNS = RunStatistics()


@dataclass
class PaddingStatistics:
    """The observations of one dataloader."""

    row_count: int = 0
    target_count: int = 0
    runs: dict[Candidate, RunStatistics] = field(default_factory=dict)
    interior_ids: IntArray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # set for a sync only
    confirmed: set[Candidate] = field(default_factory=set)  # identified by a mask, or before a reset or a checkpoint


class PaddingDetector:
    """Accumulates the evidence of one dataloader. After `merge_evidence`, all ranks detect the same padding."""

    def __init__(self, loader: str) -> None:
        self._loader = loader
        self._synced = PaddingStatistics()
        self._local = PaddingStatistics()  # since the last sync
        self._is_interior = np.zeros(1, dtype=bool)  # by id; the last entry absorbs the index -1
        self._was_interior = self._is_interior.copy()  # at the last sync
        self._repeated: set[Candidate] = set()  # those with a run of 2 or more tokens
        self._delimiters: dict[Side, set[int]] = {"left": set(), "right": set()}  # such as BOS and EOS
        self._final_ids: list[int] = []
        self._last_width: int | None = None

    def add_confirmed(self, side: Side, token_id: int) -> None:
        self._grow_tables(token_id)
        self._local.confirmed.add(Candidate(self._loader, side, token_id))

    def add_rows(self, rows: TargetRows, tokens: CandidateTokens) -> None:
        """Add the evidence of `rows`, and add to `tokens` those at their ends that may be padding."""
        ids, starts, ends = rows.ids, rows.starts, rows.ends
        self._local.row_count += len(starts)
        self._local.target_count += len(ids)
        # Single rows have no need for padding, unless it is to a fixed width or to a multiple of 8.
        is_ragged = len(starts) == 1 and bool((rows.width - (self._last_width or rows.width)) % 8)
        self._last_width = rows.width

        if not self._final_ids and self._add_ordinary_ids(rows):
            return
        right_ids = ids[ends - 1]
        is_preceded = rows.previous_ids >= 0
        left_ids = np.where(is_preceded, rows.previous_ids, ids[starts])
        if not self._grow_tables(max(int(ids.max()), int(left_ids.max()))):
            return

        interior_ids = ids.copy()
        interior_ids[ends - 1] = interior_ids[starts[~is_preceded]] = -1
        runs: list[tuple[Side, int, int, int]] = []  # (side, token_id, row, number of targets in the run)
        sides: tuple[tuple[Side, IntArray, IntArray], ...] = (
            ("left", left_ids, starts + ~is_preceded),
            ("right", right_ids, ends - 2),
        )
        for side, edge_ids, neighbors in sides:
            step, delimiters = 1 if side == "left" else -1, self._delimiters[side]
            columns = (edge_ids, ids.take(neighbors, mode="clip"), self._is_interior[edge_ids])
            for row, (token_id, neighbor_id, is_interior) in enumerate(
                zip(*map(np.ndarray.tolist, columns), strict=True)
            ):
                if is_interior or (token_id in delimiters and neighbor_id != token_id):
                    continue
                span = slice(starts.item(row), ends.item(row))
                count = _count_leading(ids[span][::step], token_id)
                interior_ids[span][::step][:count] = -1
                runs.append((side, token_id, row, count))
        self._is_interior[interior_ids] = True
        for token_id in self._final_ids:
            self._is_interior[token_id] = self._was_interior[token_id]

        searched_ids = set(self._final_ids)
        for side, token_id, row, count in runs:
            previous_id = rows.previous_ids.item(row)
            length = count + (side == "left" and previous_id >= 0)
            if length > 1 and token_id not in searched_ids:
                searched_ids.add(token_id)
                self._is_interior[token_id] |= any(_occurs_inside(ids, token_id) for ids in rows.get_other_ids())
            if self._is_interior[token_id] or (length == 1 and token_id in self._delimiters[side]):
                continue
            candidate = Candidate(self._loader, side, token_id)
            start, end = rows.starts.item(row), rows.ends.item(row)
            if side == "left":  # the first token after the padding is predicted from padding only
                first, last = start, min(start + count + rows.is_shifted, end)
            else:
                first, last = end - count, end
            indices = range(first, last) if rows.token_indices is None else rows.token_indices[first:last].tolist()
            tokens.setdefault(candidate, []).extend(indices)
            if count < end - start or previous_id not in (-1, token_id):  # a row of one id has no end to tell apart
                vote = 0 if length == 1 else 1 if rows.is_full[row] and not is_ragged else -1
                bits = math.log2(end - start - count + 1 + (previous_id >= 0 and side == "right"))
                self._add_run(candidate, RunStatistics(1, length, frozenset([length]), vote, bits))

    def _add_ordinary_ids(self, rows: TargetRows) -> bool:
        """Take the fast path if each id at an end of `rows` has occurred inside a row. Return whether it was taken."""
        ids = rows.ids
        edge_ids = rows.previous_ids.tolist() + [ids.item(end - 1) for end in rows.ends.tolist()]
        is_interior = self._is_interior[:-1]
        try:
            if min(edge_ids) < 0 or not all(map(is_interior.item, edge_ids)):
                return False
            is_interior[ids] = True
        except IndexError:  # the table must grow
            return False
        return True

    def _add_run(self, candidate: Candidate, run: RunStatistics) -> None:
        self._local.runs[candidate] = self._local.runs.get(candidate, _NO_RUNS).merge(run)
        if run.token_count > 1:
            self._repeated.add(candidate)
            self._delimiters[candidate.side].discard(candidate.token_id)
        if candidate.token_id not in self._final_ids and self.is_final(candidate):
            if self._is_padding(candidate):
                self._final_ids.append(candidate.token_id)
            elif candidate not in self._repeated:
                self._delimiters[candidate.side].add(candidate.token_id)

    def _grow_tables(self, token_id: int) -> bool:
        """Grow the tables to hold `token_id`, and return False if it is too large to be one."""
        missing_count = token_id + 2 - len(self._is_interior)
        if missing_count > 0 and token_id < MAX_VOCAB_SIZE:
            self._is_interior = np.pad(self._is_interior[:-1], (0, missing_count + 1))
            self._was_interior = np.pad(self._was_interior[:-1], (0, missing_count + 1))
        return token_id < MAX_VOCAB_SIZE

    def _get_runs(self, candidate: Candidate) -> RunStatistics:
        return self._synced.runs.get(candidate, _NO_RUNS).merge(self._local.runs.get(candidate, _NO_RUNS))

    def is_final(self, candidate: Candidate) -> bool:
        """Return whether so many rows end in `candidate` that more rows are not expected to change the result."""
        synced, local = self._synced.runs.get(candidate, _NO_RUNS), self._local.runs.get(candidate, _NO_RUNS)
        return synced.run_count + local.run_count >= FINAL_RUNS

    def has_runs(self, candidate: Candidate) -> bool:
        return candidate in self._synced.runs

    def is_refuted(self, candidate: Candidate) -> bool:
        return bool(self._is_interior[candidate.token_id])

    def is_likely(self, candidate: Candidate) -> bool:
        """Return whether `candidate` has a run of 2 or more tokens, and has not occurred inside a row."""
        return candidate in self._repeated and not self.is_refuted(candidate)

    def _is_padding(self, candidate: Candidate) -> bool:
        if self.is_refuted(candidate):
            return False
        if candidate in self._synced.confirmed or candidate in self._local.confirmed:
            return True
        runs = self._get_runs(candidate)
        # An EOS that is doubled in a few rows also has runs of different lengths.
        if runs.run_count < MIN_RUNS or len(runs.lengths) < 2 or runs.full_row_margin < max(2, runs.run_count // 10):
            return False
        row_count = self._synced.row_count + self._local.row_count
        opposite_side: Side = "left" if candidate.side == "right" else "right"
        opposite_count = self._get_runs(candidate._replace(side=opposite_side)).run_count
        if 0 < opposite_count < 0.9 * row_count:  # as in indented code; in every row, it is a BOS with the pad id
            return runs.bits >= BITS_AT_BOTH_ENDS
        target_count = self._synced.target_count + self._local.target_count
        is_frequent = len(runs.lengths) >= MIN_RUNS and runs.token_count >= FREQUENT_FRACTION * target_count
        return runs.bits >= (BITS_IF_FREQUENT if is_frequent and row_count >= MIN_ROWS else BITS)

    def find_padding(self) -> frozenset[Candidate]:
        """Return the candidates that are padding according to the evidence so far."""
        if not (self._repeated or self._synced.confirmed or self._local.confirmed):
            return frozenset()
        self._repeated = set(filter(self.is_likely, self._repeated))
        return frozenset(filter(self._is_padding, self._repeated | self._synced.confirmed | self._local.confirmed))

    def get_local_evidence(self) -> PaddingStatistics:
        """Return the evidence since the last sync. Each interior id is in one sync only, which keeps syncs small."""
        self._local.interior_ids = np.flatnonzero(self._is_interior[:-1] > self._was_interior[:-1])
        return self._local

    def merge_evidence(self, evidence: list[PaddingStatistics]) -> None:
        """Replace the local evidence with that of all ranks."""
        for item in evidence:
            self._add_evidence(self._synced, item)
        self._local = PaddingStatistics()
        self._was_interior = self._is_interior.copy()

    def merge_detector(self, other: "PaddingDetector") -> None:
        """Add all the evidence of `other`, which observed different rows, to the local evidence."""
        interior_ids = np.flatnonzero(other._is_interior[:-1])
        for item in (other._synced, other._local):
            self._add_evidence(self._local, replace(item, interior_ids=interior_ids))

    def _add_evidence(self, total: PaddingStatistics, item: PaddingStatistics) -> None:
        token_ids = [candidate.token_id for candidate in (*item.runs, *item.confirmed)]
        self._grow_tables(max(int(item.interior_ids.max(initial=0)), max(token_ids, default=0)))
        self._is_interior[item.interior_ids] = True
        total.row_count += item.row_count
        total.target_count += item.target_count
        total.confirmed |= item.confirmed
        for candidate, runs in item.runs.items():
            total.runs[candidate] = total.runs.get(candidate, _NO_RUNS).merge(runs)
            if runs.token_count > runs.run_count:
                self._repeated.add(candidate)


def has_edge_run(rows: TargetRows) -> bool:
    """Return whether `rows` alone suggest padding: a run at the end of a row, of an id that is inside no row."""
    detector = PaddingDetector("")
    candidates: CandidateTokens = {}
    detector.add_rows(rows, candidates)
    return any(map(detector.is_likely, candidates))


def _count_leading(ids: IntArray, token_id: int) -> int:
    if ids.item(0) != token_id:
        return 0
    if len(ids) == 1 or ids.item(1) != token_id:
        return 1
    return int((ids != token_id).argmax()) or len(ids)


def _occurs_inside(ids: IntArray, token_id: int) -> bool:
    """Return whether a row of `ids` [rows, columns] has `token_id` between two other ids."""
    is_other: BoolArray = (ids != token_id) & (ids >= 0)
    follows_other = np.logical_or.accumulate(is_other, axis=1)
    precedes_other = np.logical_or.accumulate(is_other[:, ::-1], axis=1)[:, ::-1]
    return bool(((ids == token_id) & follows_other & precedes_other).any())
