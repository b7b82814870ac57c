"""Arrange the counted targets of a step in the rows of their batch, for the detection of unmasked padding."""

import functools

import numpy as np

from ppl_metrics.analysis.padding import reshape_to_rows
from ppl_metrics.analysis.provenance import Origin
from ppl_metrics.data.batch import SubBatch, is_mask_or_positions
from ppl_metrics.data.token_batch import BoolArray, IntArray, TargetRows
from ppl_metrics.utilities.checks import INTEGER_DTYPES


class TargetSource:
    """A tensor that targets come from. Its values are known only if it is in the batch."""

    def __init__(self, origin: Origin, sub_batch: SubBatch) -> None:
        self._origin = origin
        self._tensors = {
            path: tensor
            for path, tensor in sub_batch.tensors.items()
            if tensor.shape == origin.shape and tensor.dtype in INTEGER_DTYPES
        }
        tensor = None if origin.path is None else self._tensors.pop(origin.path, None)
        self._labels: IntArray | None = None if tensor is None else reshape_to_rows(tensor, origin)

    def marks_padding(self) -> bool:
        """Return whether some row ends in ignored labels, and no row ends in a run of one id."""
        if self._labels is None:
            return False
        pairs = self._labels[:, -2:].tolist()
        return any(max(pair) < 0 for pair in pairs) and not any(first == last >= 0 for first, last in pairs)

    def match_slice(self, ids: IntArray, counted: BoolArray, counted_ids: IntArray) -> TargetRows | None:
        """Arrange targets that are the whole tensor, or all but its first column, by their values and without a replay.

        Return None for any other layout. `ids` and `counted` have shape [targets], and `counted_ids` is `ids[counted]`.
        """
        labels = self._labels
        if labels is None or ids.size not in (labels.size, labels.size - len(labels)):
            return None
        row_count, width = labels.shape
        # Shifted labels that were padded back to their length have no last target.
        may_be_shifted = ids.size < labels.size or not any(counted[width - 1 :: width].tolist())
        if may_be_shifted and counted_ids.tobytes() == labels[:, 1:].astype(counted_ids.dtype).tobytes():
            starts, ends, is_full = _get_full_row_layout(row_count, width - 1)
            previous_ids = np.maximum(labels[:, 0].astype(np.int64), -1)
            return TargetRows(counted_ids, None, starts, ends, previous_ids, is_full, width, True, self._get_other_ids)

        ids, counted = ids.reshape(row_count, -1), counted.reshape(row_count, -1)
        if ids.shape == labels.shape and ((ids == labels) >= counted).all():
            return self.make_rows(counted_ids, None, counted, is_shifted=False)
        if not may_be_shifted:
            return None
        is_counted = np.zeros(labels.shape, dtype=bool)
        is_counted[:, 1:] = counted[:, : width - 1]
        if not (labels[is_counted] == counted_ids).all():
            return None
        return self.make_rows(counted_ids, None, is_counted, is_shifted=True)

    def make_rows(
        self, ids: IntArray, token_indices: IntArray | None, is_counted: BoolArray, is_shifted: bool
    ) -> TargetRows:
        """Arrange `ids`, which are the elements that `is_counted` [rows, columns] selects, in order."""
        lengths = is_counted.sum(axis=1)
        rows = lengths.nonzero()[0]
        lengths = lengths[rows]
        ends = lengths.cumsum()
        first_columns = is_counted.argmax(axis=1)[rows]

        inputs = None
        if self._labels is not None and is_shifted:
            inputs, first_columns = self._labels, first_columns - 1
        elif self._labels is not None:
            inputs = self._find_shifted_inputs(self._labels, is_counted)
        previous_ids = np.full(len(rows), -1) if inputs is None else inputs[rows, first_columns]
        return TargetRows(
            ids=ids,
            token_indices=token_indices,
            starts=ends - lengths,
            ends=ends,
            previous_ids=np.maximum(previous_ids, -1, dtype=np.int64),
            is_full=(is_counted[:, -1] | is_counted[:, -2])[rows],
            width=is_counted.shape[1],
            is_shifted=is_shifted or inputs is not None,
            get_other_ids=self._get_other_ids,
        )

    def _find_shifted_inputs(self, labels: IntArray, is_counted: BoolArray) -> IntArray | None:
        """Return the tensor of the batch for which `labels[:, t] == inputs[:, t + 1]`, if any."""
        for inputs in self._get_other_ids():
            if ((inputs[:, 1:] == labels[:, :-1]) >= is_counted[:, :-1]).all() and not (inputs == labels).all():
                return inputs
        return None

    def _get_other_ids(self) -> list[IntArray]:
        """Return the batch's other tensors of token ids of the same shape. A mask has no value above 1."""
        tensors = (tensor for path, tensor in self._tensors.items() if not is_mask_or_positions(path))
        return [ids for tensor in tensors if (ids := reshape_to_rows(tensor, self._origin)).max() > 1]


@functools.lru_cache(maxsize=64)
def _get_full_row_layout(row_count: int, length: int) -> tuple[IntArray, IntArray, BoolArray]:
    """Return `starts`, `ends` and `is_full` for rows in which every target is counted."""
    starts = np.arange(row_count) * length
    return starts, starts + length, np.ones(row_count, dtype=bool)
