"""The state of a metric in `metrics`, as an immutable value that merges across batches, ranks and checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
type Chunks[Item] = tuple[list[Item], ...]  # a list that is split into O(log n) chunks, which are never modified

ELEMENTWISE_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class StateValue(NamedTuple):
    """The value of one state that `Metric.add_state` registered."""

    reduction: str  # "cat" for a list state, or else a key of `ELEMENTWISE_REDUCTIONS`
    chunks: Chunks[Array]  # the items of a list state, or the one array of a tensor state

    @property
    def arrays(self) -> list[Array]:
        return [array for chunk in self.chunks for array in chunk]

    def merge(self, other: "StateValue") -> "StateValue":
        if self.reduction == "cat":
            return StateValue("cat", concat_chunks(self.chunks, other.chunks))
        with np.errstate(all="ignore"):
            merged = ELEMENTWISE_REDUCTIONS[self.reduction](self.chunks[0][0], other.chunks[0][0])
        return StateValue(self.reduction, ([np.asarray(merged)],))


MetricState = Mapping[str, StateValue]  # keyed by state name


def merge_states(first: MetricState, second: MetricState) -> MetricState:
    return {name: value.merge(second[name]) for name, value in first.items()}


def concat_chunks[Item](first: Chunks[Item], second: Chunks[Item]) -> Chunks[Item]:
    """Join chunks of similar size. A single list, or one chunk per batch, would cost an O(n) copy per batch."""
    chunks = [*first, *second]
    while len(chunks) > 1 and 2 * len(chunks[-1]) >= len(chunks[-2]):
        chunks[-2:] = [chunks[-2] + chunks[-1]]
    return tuple(chunks)
