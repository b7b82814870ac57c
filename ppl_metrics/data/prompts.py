"""Extraction of the context from which a sequence's targets are predicted: its prompt, or an encoder's input.

    input_ids    [   0,    5,    8,  3,  9,    0]
    labels       [-100, -100, -100,  3,  9, -100]     the context is [5, 8, 3], and the prompt is [5, 8]

Both are independent of the padding, so they identify a sample regardless of how it was batched.
"""

from typing import NamedTuple

import numpy as np

from ppl_metrics.data.batch import SubBatch, is_mask_or_positions
from ppl_metrics.data.token_batch import BoolArray, IntArray, ModelInputs, TokenPositions
from ppl_metrics.utilities.checks import INTEGER_DTYPES


class Context(NamedTuple):
    """The context of one sequence."""

    ids: IntArray  # all input ids before the last target
    prompt: IntArray  # the subset of `ids` that are not targets


def find_model_inputs(
    sub_batch: SubBatch, index: int, token_positions: TokenPositions, ids: IntArray, pad_ids: list[int]
) -> ModelInputs | None:
    """Return the input ids of the sub-batch at `index`, or None unless their rows match the rows of the targets."""
    layout = token_positions.layouts[index]
    candidates = [
        (path, tensor)
        for path, tensor in sub_batch.tensors.items()
        if tensor.dtype in INTEGER_DTYPES
        and tensor.ndim > 1
        and not is_mask_or_positions(path)
        and "mask" not in str(path[-1:])
    ]
    if not candidates or not token_positions.is_in_order:
        return None
    _, tensor = min(candidates, key=lambda candidate: candidate[0][-1:] != ("input_ids",))  # default: the first
    if tensor.ndim <= layout.sample_axis or tensor.shape[layout.sample_axis] != layout.row_count or not tensor.numel():
        return None

    rows = np.moveaxis(tensor.numpy(), layout.sample_axis, 0).reshape(layout.row_count, -1).astype(np.int64)
    attention_mask = np.ones(rows.shape, dtype=bool)
    for path, mask in sub_batch.find_tensors_by_suffix("attention_mask").items():
        if mask.shape == tensor.shape and "decoder" not in str(path[-1]):
            attention_mask = np.moveaxis(mask.bool().numpy(), layout.sample_axis, 0).reshape(rows.shape).copy()

    shift = None
    if tensor.shape == layout.shape:
        is_in_sub_batch = token_positions.sub_batch[token_positions.sequence] == index
        shift = _detect_shift(rows.ravel(), token_positions.select_tokens(is_in_sub_batch), ids[is_in_sub_batch])
    return ModelInputs(rows, attention_mask, shift, pad_ids)


def _detect_shift(inputs: IntArray, token_positions: TokenPositions, ids: IntArray) -> int | None:
    """Return 0 if each target equals the input at its index, 1 if it equals the next input, and otherwise None."""
    if np.array_equal(inputs[token_positions.flat_index], ids):
        return 0
    # The last target of a sequence may be absent from the inputs.
    last_element = np.zeros(len(token_positions.row), dtype=np.int64)
    np.maximum.at(last_element, token_positions.sequence, token_positions.flat_index)
    is_input = token_positions.flat_index < last_element[token_positions.sequence]
    return 1 if np.array_equal(inputs[token_positions.flat_index[is_input] + 1], ids[is_input]) else None


def get_context(token_positions: TokenPositions, sequence: int, token_indices: IntArray) -> Context | None:
    """Return the context of `sequence`, whose targets are at `token_indices`, or None if it is unknown."""
    sub_batch_index = int(token_positions.sub_batch[sequence])
    inputs = token_positions.inputs[sub_batch_index] if token_positions.inputs else None
    if inputs is None or not len(token_indices):
        return None
    if inputs.shift is None:  # the inputs are a different text, such as an encoder's input
        row = token_positions.row[sequence]
        if np.count_nonzero((token_positions.row == row) & (token_positions.sub_batch == sub_batch_index)) > 1:
            return None
        ids = inputs.rows[row][inputs.attention_mask[row]]
        ids = ids[_mask_leading_padding(ids, inputs.pad_ids) & _mask_leading_padding(ids[::-1], inputs.pad_ids)[::-1]]
        return Context(ids, prompt=ids)

    target_elements = token_positions.flat_index[token_indices] + inputs.shift
    elements = np.arange(token_positions.start[token_indices[0]], target_elements.max())
    elements = elements[inputs.attention_mask.take(elements)]
    elements = elements[_mask_leading_padding(inputs.rows.take(elements), inputs.pad_ids)]
    return Context(inputs.rows.take(elements), prompt=inputs.rows.take(elements[~np.isin(elements, target_elements)]))


def _mask_leading_padding(ids: IntArray, pad_ids: list[int]) -> BoolArray:
    """Return a mask that is False for the leading padding of `ids` and True elsewhere."""
    is_kept: BoolArray = np.logical_or.accumulate(~np.isin(ids, pad_ids))
    return is_kept
