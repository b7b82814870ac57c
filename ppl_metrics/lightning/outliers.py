"""Select the logging windows whose worst training sequences are written to a table.

A stream has no end of epoch, so the epoch's worst sequences would always be those of its worst shard. TensorBoard keeps
only a sample of the tables, so a window gets one only if it is an outlier among the recent windows.
"""

import math
from collections.abc import Sequence

from ppl_metrics.aggregation.totals import WorstSequence

_BLOCK_STEPS = 25  # shorter windows share one entry in the history, so that one bad shard cannot fill it
_HISTORY_BLOCKS = 50
_OUTLIER_COUNT = 4  # the number of entries in the history that do not raise the threshold
_THRESHOLD_FACTOR = 1.5
_MIN_THRESHOLD = 0.25  # nats


class OutlierDetector:
    """Compares the excess loss, `nll - baseline`, of each window's worst sequence with those of earlier windows."""

    def __init__(self) -> None:
        self._history: dict[int, WorstSequence] = {}  # the worst sequence of each block of steps, oldest first

    def add_window(self, worst: WorstSequence) -> bool:
        """Record the worst sequence of a window, and return whether it is the first or an outlier."""
        threshold = self._compute_threshold() if self._history else -math.inf
        previous = self._history.get(_get_block(worst), worst)
        if previous is not worst:
            threshold = max(threshold, _THRESHOLD_FACTOR * _compute_excess(previous))
        self.record(worst)
        return _compute_excess(worst) > threshold

    def record(self, sequence: WorstSequence) -> None:
        """Add `sequence` to the history, unless its block has a worse one."""
        block = _get_block(sequence)
        self._history[block] = max(self._history.get(block, sequence), sequence, key=_compute_excess)
        if len(self._history) > _HISTORY_BLOCKS:
            del self._history[next(iter(self._history))]

    def get_outliers(self, candidates: list[WorstSequence], excluded: Sequence[WorstSequence]) -> list[WorstSequence]:
        """Return the outliers of the history and of `candidates`, one per block, but none in a block of `excluded`."""
        by_block = self._history | {_get_block(sequence): sequence for sequence in candidates}
        threshold = self._compute_threshold()
        blocks = sorted(by_block.keys() - map(_get_block, excluded))
        return [by_block[block] for block in blocks if _compute_excess(by_block[block]) > threshold]

    def _compute_threshold(self) -> float:
        typical_excesses = sorted(map(_compute_excess, self._history.values()))[:-_OUTLIER_COUNT]
        return max(_MIN_THRESHOLD, _THRESHOLD_FACTOR * max(typical_excesses, default=0.0))


def _get_block(sequence: WorstSequence) -> int:
    return sequence.step // _BLOCK_STEPS


def _compute_excess(sequence: WorstSequence) -> float:
    return sequence.nll - sequence.baseline if math.isfinite(sequence.nll) else math.inf
