"""Map the source indices of the targets to their sequences and positions, and to a padding mask."""

import math
from collections.abc import Iterator

import numpy as np

from ppl_metrics.analysis.padding import MaskDetector, Padding, reshape_to_rows
from ppl_metrics.analysis.provenance import Origin, Provenance, ProvenanceResolver, get_source_indices, merge_origins
from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.token_batch import BoolArray, IntArray, TargetLayout, TokenPositions

MIN_ROW_LENGTH = 3  # a shorter row has no interior, which the detection of unmasked padding needs


class TokenLocator:
    """Locates the concatenated elements of `provenances` in the batch. Array arguments have shape [targets]."""

    def __init__(
        self, provenances: list[Provenance], counted: BoolArray, resolver: ProvenanceResolver, detector: MaskDetector
    ) -> None:
        self._sub_batches = resolver.sub_batches
        self._origins = sorted(merge_origins(provenances))
        self._source_indices = get_source_indices([provenance.index_tensor for provenance in provenances])
        self._first_column = _find_first_column(provenances, self._source_indices[counted], self._origins[0])
        self.paddings = {origin: detector.find_padding(origin, resolver) for origin in self._origins}

    def has_repeated_targets(self, counted: BoolArray) -> bool:
        source_indices = self._source_indices[counted & (self._source_indices > 0)]
        return bool(np.bincount(source_indices).max(initial=0) > 1)

    def compute_padding_mask(self, ids: IntArray) -> BoolArray:
        """Return True for each target that a mask of the batch marks as padding."""
        is_padding = np.zeros(len(ids), dtype=bool)
        for origin, padding in self.paddings.items():
            if padding is None:
                continue
            in_origin, element = self._find_elements(origin)
            is_excluded = np.zeros_like(padding.mask)
            if padding.is_excluded is not None:
                is_excluded |= padding.is_excluded
            shifts_targets = self._first_column > 0  # then the first non-padding token is predicted from padding
            if padding.follows_padding is not None and shifts_targets:
                is_excluded |= padding.follows_padding
            # The step may have overwritten the first padding token with EOS, or appended EOS.
            is_unchanged = (padding.labels.take(element) == ids[in_origin]) & (self._source_indices[in_origin] > 0)
            is_padding[in_origin] = is_excluded.take(element) & is_unchanged
        return is_padding

    def iterate_token_grids(self, origins: list[Origin], counted: BoolArray) -> Iterator[tuple[Origin, IntArray, bool]]:
        """Yield `(origin, grid, is_shifted)`. `grid` [rows, columns] has each counted target's index, or else -1."""
        if not origins:
            return
        token_indices = np.where(counted & (self._source_indices > 0), counted.cumsum() - 1, -1)
        for origin in origins:
            if origin.size < MIN_ROW_LENGTH * max(origin.row_count, 1):
                continue
            in_origin, element = self._find_elements(origin)
            indices = token_indices[in_origin]
            grid = np.full(origin.size, -1)
            grid[element[indices >= 0]] = indices[indices >= 0]
            yield origin, grid.reshape(origin.row_count, -1), self._first_column > 0

    def compute_positions(self, counted: BoolArray, reorders_rows: bool) -> TokenPositions | None:
        """Return the positions, or None unless every counted target comes from a tensor with known rows."""
        if not self._source_indices[counted].all() or any(origin.sub_batch is None for origin in self._origins):
            return None
        sequence = np.zeros_like(self._source_indices)
        column = np.zeros_like(self._source_indices)
        element = np.zeros_like(self._source_indices)
        rows: list[int] = []  # [sequences]
        sub_batch_indices: list[int] = []  # [sequences]
        layouts = []
        for index, sub_batch in enumerate(self._sub_batches):
            origins = [origin for origin in self._origins if origin.sub_batch == index]
            layout = _infer_layout(origins, sub_batch)
            if layout is None:
                return None
            layouts.append(layout)
            first_sequence = len(rows)
            for origin in origins:
                in_origin, origin_element = self._find_elements(origin)
                element[in_origin] = origin_element
                origin_sequence, column[in_origin], origin_rows = _assign_sequences(
                    origin, origin_element, sub_batch, self.paddings[origin]
                )
                if origin.listed_sample is None:
                    sequence[in_origin] = len(rows) + origin_sequence
                    rows += origin_rows
                else:
                    sequence[in_origin] = first_sequence + origin.listed_sample
                    rows[first_sequence:] = range(layout.row_count)
            sub_batch_indices += [index] * (len(rows) - first_sequence)

        start = element - column
        column += self._source_indices < 0  # a fill value is one column after the element that it refers to
        is_traced = all(origin.path is not None for origin in self._origins)
        return TokenPositions(
            sequence=sequence,
            position=np.maximum(column + 1 - self._first_column, 1),
            flat_index=element,
            start=start,
            sub_batch=np.array(sub_batch_indices, dtype=np.int64),
            row=np.array(rows, dtype=np.int64),
            layouts=layouts,
            is_traced=is_traced,
            is_in_order=is_traced or not reorders_rows,
        )

    def _find_elements(self, origin: Origin) -> tuple[BoolArray, IntArray]:
        """Return the mask of the targets that come from `origin`, and their flat indices into it."""
        element = np.abs(self._source_indices) - origin.first_index
        in_origin = (element >= 0) & (element < origin.size)
        return in_origin, element[in_origin]


def _find_first_column(provenances: list[Provenance], counted_indices: IntArray, origin: Origin) -> int:
    """Return the column of a sequence's first target: 1 for `ids[:, 1:]`, and 0 for pre-shifted labels.

    If a time step has several ids, as with codebooks, their count replaces 1.
    """
    sample_shape = [length for axis, length in enumerate(origin.shape) if axis != origin.sample_axis]

    def get_columns(source_indices: IntArray) -> IntArray:
        element = source_indices - origin.first_index
        return element[(element >= 0) & (element < origin.size)] % max(1, math.prod(sample_shape))

    # A mask may have selected only later tokens, so use the indices from before the selection.
    index_tensors = [
        provenance.index_tensor if provenance.before_selection is None else provenance.before_selection
        for provenance in provenances
    ]
    columns = get_columns(get_source_indices(index_tensors))
    # Targets that were shifted with `roll` end with column 0, which is not counted.
    if not len(columns) or columns[0] == 0 or not get_columns(counted_indices).all():
        return 0
    ids_per_time_step = math.prod(sample_shape[1:])
    return min(int(columns[columns > 0].min()), ids_per_time_step)


def _infer_layout(origins: list[Origin], sub_batch: SubBatch) -> TargetLayout | None:
    """Return the layout, or None if the elements of `origins` cannot be assigned to samples."""
    row_counts = {
        origin.row_count if origin.listed_sample is None else sub_batch.listed_sample_count for origin in origins
    }
    if len(row_counts) > 1 or not all(_has_known_rows(origin, sub_batch, len(origins)) for origin in origins):
        return None
    row_count = max(row_counts, default=0)
    if len(origins) != 1:
        return TargetLayout(row_count)
    (origin,) = origins
    if _is_packed(sub_batch) and _find_document_starts(origin, sub_batch, mask=None) is None and origin.path is None:
        return None  # untraced code created the targets, so they cannot be aligned with the document boundaries
    return TargetLayout(row_count, origin.shape, origin.sample_axis or 0)


def _has_known_rows(origin: Origin, sub_batch: SubBatch, origin_count: int) -> bool:
    """Return whether `origin` has a sample axis, or is a flat tensor that can be treated as one row."""
    if origin.sample_axis is not None or origin.listed_sample is not None or sub_batch.sampler_info.sample_count == 1:
        return True
    has_boundaries = any(map(sub_batch.find_tensors_by_suffix, ("cu_seq_lens_q", "position_ids")))
    return origin.path is not None and origin_count == 1 and bool(has_boundaries or sub_batch.loader.items_are_batches)


def _is_packed(sub_batch: SubBatch) -> bool:
    for positions in sub_batch.find_tensors_by_suffix("position_ids").values():
        restarts = (positions[..., 1:] < positions[..., :-1]) & (positions[..., 1:] == 0)
        if restarts.any():
            return True
    return bool(sub_batch.find_tensors_by_suffix("cu_seq_lens_q"))


def _assign_sequences(
    origin: Origin, element: IntArray, sub_batch: SubBatch, padding: Padding | None
) -> tuple[IntArray, IntArray, list[int]]:
    """Return each element's sequence index, its column within that sequence, and each sequence's row."""
    column_count = max(1, origin.size // max(1, origin.row_count))
    mask = None if padding is None else padding.mask
    starts = _find_document_starts(origin, sub_batch, mask)
    if starts is None:
        row, column = np.divmod(element, column_count)
        if mask is not None:
            column -= mask.argmax(axis=1)[row]  # left padding
        return row, column, list(range(origin.row_count))

    first_elements = np.flatnonzero(starts)
    document = np.maximum(np.searchsorted(first_elements, element, side="right") - 1, 0)
    return document, element - first_elements[document], (first_elements // column_count).tolist()


def _find_document_starts(origin: Origin, sub_batch: SubBatch, mask: BoolArray | None) -> BoolArray | None:
    """Return a [rows, columns] mask of each packed document's first token, or None if the batch has no boundaries."""
    boundaries = list(sub_batch.find_tensors_by_suffix("cu_seq_lens_q").values())
    positions = [
        tensor for tensor in sub_batch.find_tensors_by_suffix("position_ids").values() if tensor.shape == origin.shape
    ]
    if not origin.size or origin.listed_sample is not None:
        return None
    if boundaries and int(boundaries[0].max()) <= origin.size:
        starts = np.isin(np.arange(origin.size), boundaries[0].numpy()).reshape(origin.row_count, -1)
    elif positions:
        position = reshape_to_rows(positions[0], origin)
        starts = position == (position if mask is None or not mask.any() else position[mask]).min()
    else:
        return None

    if mask is None:
        starts[:, 0] = True
        return starts
    starts &= mask
    starts[np.arange(origin.row_count), mask.argmax(axis=1)] = True
    return starts
