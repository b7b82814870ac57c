"""Detect the targets that are padding, even if the loss scores them (rule 5 in loss_selection.py).

    labels    [7, 3, 9, 0, 0]
    mask      [1, 1, 1, 0, 0]

A mask is any 0/1 tensor of the batch with the shape of the labels. It marks padding if its zeros are at the ends of the
rows and cover runs of one id, or if its ones do, as in a `key_padding_mask`. Labels that mark padding with -100 take
precedence: `[7, 3, 9, 0, -100]` keeps its 0, which is then an EOS token. All arrays have shape [rows, columns].

Padding that no mask identifies is detected from the rows of many batches, in aggregation/padding_detection.py.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ppl_metrics.analysis.provenance import Origin, ProvenanceResolver
from ppl_metrics.data.batch import KeyPath, is_mask_or_positions
from ppl_metrics.data.token_batch import MASKED_PADDING, BoolArray, IntArray, Side
from ppl_metrics.utilities import transfer
from ppl_metrics.utilities.exceptions import Diagnostic

SCORED_PADDING = Diagnostic(
    code=MASKED_PADDING,
    message=(
        "The loss scores tokens that a mask in the batch marks as padding, or the first token after left padding, "
        "which is predicted from padding only. These tokens are excluded from the metrics, which therefore differ "
        "from the loss. To exclude them from the loss too, set their labels to -100."
    ),
)


class Padding(NamedTuple):
    """The padding of one origin tensor."""

    mask: BoolArray  # False at padding
    labels: IntArray
    is_excluded: BoolArray | None = None  # the labels to exclude; None if the labels already mark all padding
    follows_padding: BoolArray | None = None  # each row's first token after left padding, predicted from padding only

    def find_pad_ids(self) -> list[tuple[Side, int]]:
        """Return the id of the excluded labels at each end where it forms a run, unless the mask keeps it elsewhere."""
        if self.is_excluded is None:
            return []
        pad_ids: list[tuple[Side, int]] = []
        edges: tuple[tuple[Side, slice], ...] = (("left", slice(2)), ("right", slice(-2, None)))
        for side, columns in edges:
            ids = self.labels[:, columns][self.is_excluded[:, columns].all(axis=1)]
            if ids.size and _is_single_id(ids) and not (self.labels[~self.is_excluded] == ids.item(0)).any():
                pad_ids.append((side, ids.item(0)))
        return pad_ids


class MaskDetector:
    """Keeps state across steps, because a batch with little padding does not reveal whether its labels mark it."""

    def __init__(self) -> None:
        self._labels_mark_padding = False
        self._is_left_padded = False
        self.has_all_ones_mask = False  # in the latest batch

    def find_padding(self, origin: Origin, resolver: ProvenanceResolver) -> Padding | None:
        """Return the padding that a mask of the batch marks in `origin`, and update the state for later batches."""
        index = origin.sub_batch or 0
        sub_batch = resolver.sub_batches[index]
        self.has_all_ones_mask = False
        labels = sub_batch.tensors.get(origin.path) if origin.path is not None else None
        if labels is None or labels.shape != origin.shape or not origin.size:  # context_parallel resizes its buffers
            return None
        masks = {}
        others = {}
        for path, tensor in sub_batch.tensors.items():
            if tensor is labels or tensor.shape != origin.shape:
                continue
            values = reshape_to_rows(tensor, origin)
            mask = _convert_to_mask(values)
            if mask is None:
                others[path] = values
            elif (one_count := np.count_nonzero(mask)) == mask.size:
                self.has_all_ones_mask = True
            elif one_count:
                masks[path] = mask
        if not masks:
            return None

        label_rows = reshape_to_rows(labels, origin)
        for path, mask, is_inverted in self._iterate_polarities(masks):
            is_attention_mask = str(path[-1]).endswith("attention_mask")
            padding = self._infer_padding(mask, label_rows, others, is_attention_mask)
            # A mask that is 1 at a prompt covers labels of -100 too, but the inputs there are not padding.
            if padding is None or (is_inverted and padding.is_excluded is None and padding.follows_padding is None):
                continue
            self._labels_mark_padding |= padding.is_excluded is None
            self._is_left_padded |= padding.follows_padding is not None and not mask[:, 0].all()
            if padding.is_excluded is None or not resolver.is_embedding_input(index, path):
                return padding
        return None

    def _iterate_polarities(self, masks: dict[KeyPath, BoolArray]) -> Iterator[tuple[KeyPath, BoolArray, bool]]:
        """Yield `(path, mask, is_inverted)`: each mask as it is, and then inverted."""
        for path, mask in masks.items():
            yield path, mask, False
        for path, mask in masks.items():
            # Beside a mask without padding, a 1 marks something else, as in a `special_tokens_mask`.
            if not self.has_all_ones_mask:
                yield path, ~mask, True

    def _infer_padding(
        self, mask: BoolArray, labels: IntArray, others: dict[KeyPath, IntArray], is_attention_mask: bool
    ) -> Padding | None:
        # mask [1, 1, 0], labels [7, 3, -100]: by far the most common case.
        is_right_padded = not np.count_nonzero(mask[:, :-1] < mask[:, 1:])
        if is_right_padded and not np.count_nonzero(labels[~mask] >= 0):
            return Padding(mask, labels)
        if not _has_padding_pattern(mask, self._is_left_padded) or np.array_equal(mask, labels):
            return None

        other_ids = [ids for path, ids in others.items() if ids.max() not in (0, 1) and not is_mask_or_positions(path)]

        # mask [1, 1, 0], inputs [7, 3, 0], labels [3, 0, 0]: the mask belongs to the inputs; the labels are shifted.
        padded_inputs = [ids for ids in other_ids if _is_single_id(ids[~mask])]
        for ids in padded_inputs:
            if not _match_ids(labels, ids, mask) and _match_shifted_ids(labels, ids, mask):
                return _make_shifted_padding(mask, labels, ids)

        # mask [0, 1, 1], labels [-100, 7, 3]: a completion mask has the same pattern, so the inputs must be padded too.
        is_scored = ~mask & (labels >= 0)
        has_scored_run = is_scored[:, :2].all(axis=1).any() or is_scored[:, -2:].all(axis=1).any()
        if (labels[~mask] < 0).any() and not has_scored_run:
            is_input_mask = any(_match_ids(labels, ids, mask) for ids in padded_inputs)
            marks_left_padding = (labels[mask.cumsum(axis=1) == 0] < 0).all()
            if is_input_mask or (is_attention_mask and marks_left_padding):
                return Padding(mask, labels, follows_padding=_find_first_after_padding(mask))
            return None

        # mask [1, 1, 0], labels [7, 3, 0]: the loss may score the padding. An encoder mask would cover a different id.
        has_single_pad_id = _is_single_id(np.concatenate([labels[is_scored], *(ids[~mask] for ids in padded_inputs)]))
        if not has_single_pad_id or self._is_ambiguous(mask, labels, other_ids):
            return None
        return Padding(mask, labels, is_excluded=is_scored, follows_padding=_find_first_after_padding(mask))

    def _is_ambiguous(self, mask: BoolArray, labels: IntArray, other_ids: list[IntArray]) -> bool:
        """Return whether `mask` covers at most one token per row, and may be an EOS mask or an encoder mask."""
        if (~mask).sum(axis=1).max() > 1:
            return False
        has_other_text = not all(_match_ids(labels, ids, mask) for ids in other_ids)
        return self._labels_mark_padding or has_other_text or bool((labels < 0).any())


def _make_shifted_padding(mask: BoolArray, labels: IntArray, ids: IntArray) -> Padding:
    """Return the padding of `labels` when `mask` belongs to `ids` and `labels[:, t] == ids[:, t + 1]`."""
    is_excluded = ~mask
    if not (labels[:, :-1][~mask[:, :-1]] < 0).any():
        next_is_padding = np.ones_like(mask)
        next_is_padding[:, :-1] = ~mask[:, 1:]
        is_excluded = is_excluded | (next_is_padding & (labels == ids[~mask][0]))
    return Padding(mask, labels, is_excluded)


def reshape_to_rows(tensor: Tensor, origin: Origin) -> NDArray[Any]:
    """Reshape a tensor of shape `origin.shape` to [rows, columns]."""
    values = transfer.to_numpy(tensor)
    if origin.sample_axis:
        values = np.moveaxis(values, origin.sample_axis, 0)
    return values.reshape(origin.row_count, -1)


def _convert_to_mask(values: NDArray[Any]) -> BoolArray | None:
    """Return `values` as booleans, or None unless all are 0 or 1. The first value rules out most tensors of ids."""
    if values.item(0) not in (0, 1):
        return None
    mask = values.astype(bool)
    return None if np.count_nonzero(values != mask.astype(values.dtype)) else mask


def _has_padding_pattern(mask: BoolArray, is_left_padded: bool) -> bool:
    """Return whether the zeros are at the ends of the rows and cover more than one BOS or EOS token per row."""
    left_counts = (mask.cumsum(axis=1) == 0).sum(axis=1)
    right_counts = (mask[:, ::-1].cumsum(axis=1) == 0).sum(axis=1)
    has_interior_zeros = ((~mask).sum(axis=1) > left_counts + right_counts).any()
    masks_bos = not is_left_padded and (left_counts == 1).all()
    masks_eos = len(mask) > 1 and (right_counts == 1).all()
    return not (has_interior_zeros or masks_bos or masks_eos)


def _is_single_id(values: IntArray) -> bool:
    return bool(values.min() == values.max() >= 0)


def _match_ids(labels: IntArray, ids: IntArray, mask: BoolArray) -> bool:
    return bool(((labels == ids) | (labels < 0) | ~mask).all())


def _match_shifted_ids(labels: IntArray, ids: IntArray, mask: BoolArray) -> bool:
    return _match_ids(labels[:, :-1], ids[:, 1:], mask[:, :-1] & mask[:, 1:])


def _find_first_after_padding(mask: BoolArray) -> BoolArray:
    is_left_padded = ~mask[:, :1]
    follows_padding: BoolArray = mask & (mask.cumsum(axis=1) == 1) & is_left_padded
    return follows_padding
