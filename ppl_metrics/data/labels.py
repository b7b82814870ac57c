"""Expansion of the per-row, per-document or per-token labels of `group_by` and `sample_id` to one label per token."""

import logging
from collections.abc import Mapping
from numbers import Integral
from pathlib import PurePath

import numpy as np
from torch import Tensor

from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.token_batch import IntArray, Label, TokenBatch, TokenLabels, TokenPositions
from ppl_metrics.utilities.config import LabelSource
from ppl_metrics.utilities.exceptions import make_option_diagnostic

logger = logging.getLogger(__name__)


class BatchLabels:
    """The labels of one option for one batch. Copy `by_sub_batch` to the host before calling `expand_to_tokens`."""

    def __init__(self, option: str, source: LabelSource, sub_batches: list[SubBatch]) -> None:
        self.option = option
        self.by_sub_batch: list[object] = []
        self._error_message = ""
        try:
            self.by_sub_batch = [
                _to_nested_lists(_extract_labels(option, source, sub_batch)) for sub_batch in sub_batches
            ]
        except Exception as error:  # `source` may be a user-defined function
            self._record_failure(error)

    def expand_to_tokens(self, batch: TokenBatch) -> TokenLabels | None:
        """Return one label per token. If the labels are invalid, add a diagnostic to `batch` and return None."""
        if batch.token_positions is None:
            return None
        if not self._error_message:
            try:
                return self._expand_labels(batch.token_positions)
            except (TypeError, ValueError) as error:
                self._record_failure(error)
        batch.diagnostics.append(make_option_diagnostic(self.option, self._error_message))
        return None

    def _record_failure(self, error: Exception) -> None:
        logger.debug("`%s` failed.", self.option, exc_info=True)
        self._error_message = f"`{self.option}` failed with {type(error).__name__}: {str(error).removesuffix('.')}."

    def _expand_labels(self, token_positions: TokenPositions) -> TokenLabels:
        if not token_positions.is_in_order:
            raise ValueError("The step reorders its rows, and its targets cannot be traced back to the batch.")
        label_to_code: dict[Label, int] = {}
        codes = np.zeros_like(token_positions.sequence)
        token_sub_batch = token_positions.sub_batch[token_positions.sequence]
        for index, labels in enumerate(self.by_sub_batch):
            is_in_sub_batch = token_sub_batch == index
            if is_in_sub_batch.any():
                label_codes = _encode_labels(labels, label_to_code)
                positions = token_positions.select_tokens(is_in_sub_batch)
                codes[is_in_sub_batch] = _broadcast_to_tokens(label_codes, positions, index)
        return TokenLabels(list(label_to_code), codes)


def _extract_labels(option: str, source: LabelSource, sub_batch: SubBatch) -> object:
    if callable(source):
        return source(sub_batch.data)
    batch = sub_batch.data
    if isinstance(batch, Mapping):
        batch = {**sub_batch.entries, **batch}
    try:
        return batch[source]
    except (LookupError, TypeError):
        contents = f"the keys {list(batch)}" if isinstance(batch, dict) else f"no keys ({type(batch).__name__})"
        raise ValueError(
            f"`{option}={source!r}` is not in the batch, which has {contents}. Add the key, or pass a callable."
        ) from None


def _to_nested_lists(labels: object) -> object:
    """Copy `labels` into new lists, because `HostCopy` replaces the tensors in them in place."""
    if isinstance(labels, np.ndarray | np.generic):
        return labels.tolist()
    if isinstance(labels, list | tuple | range):
        return [_to_nested_lists(label) for label in labels]
    return labels


def _encode_labels(labels: object, label_to_code: dict[Label, int]) -> IntArray:
    """Return integer codes with the shape of `labels`, and add unseen labels to `label_to_code`."""
    if isinstance(labels, Tensor):
        unique_labels, inverse = np.unique(labels.numpy(force=True), return_inverse=True)
        unique_codes = [_encode_label(label, label_to_code) for label in unique_labels.tolist()]
        return np.array(unique_codes, dtype=np.int64)[inverse].reshape(labels.shape)
    if not isinstance(labels, list):
        return np.array(_encode_label(labels, label_to_code))
    if not any(isinstance(label, list | Tensor) for label in labels):
        return np.array([_encode_label(label, label_to_code) for label in labels], dtype=np.int64)

    rows = [_encode_labels(row, label_to_code) for row in labels]
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    return np.concatenate([row.ravel() for row in rows])  # ragged: one list of document labels per row


def _encode_label(label: object, label_to_code: dict[Label, int]) -> int:
    if isinstance(label, bool | str | PurePath):
        return label_to_code.setdefault(str(label), len(label_to_code))
    if isinstance(label, Integral):
        return label_to_code.setdefault(int(label), len(label_to_code))
    if label is None:
        return label_to_code.setdefault(None, len(label_to_code))
    raise ValueError(f"Expected each label to be a string or an integer, but got {label!r:.200}.")


def _broadcast_to_tokens(codes: IntArray, token_positions: TokenPositions, sub_batch_index: int) -> IntArray:
    """Return one code per token. `token_positions` must contain only the tokens of this sub-batch."""
    layout = token_positions.layouts[sub_batch_index]
    sequences = np.flatnonzero(token_positions.sub_batch == sub_batch_index)
    if codes.ndim == 0:
        return codes
    if codes.size == layout.row_count:
        return codes.take(token_positions.row[token_positions.sequence])
    if codes.shape == layout.shape:
        return np.moveaxis(codes, layout.sample_axis, 0).take(token_positions.flat_index)
    if codes.size == len(sequences):
        return codes.take(token_positions.sequence - int(sequences[0]))

    per_document = "" if len(sequences) == layout.row_count else f", per document ({len(sequences)})"
    raise ValueError(
        f"Expected one label per row ({layout.row_count}){per_document} or per token ({list(layout.shape)}), but got "
        f"labels of shape {list(codes.shape)}."
    )
