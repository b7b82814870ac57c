"""Pass the dataset columns of `group_by` and `sample_id` around the Trainer's collator, to the meter."""

import copy
import json
import logging
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer

from ppl_metrics.huggingface.isolation import preserve_rng_state
from ppl_metrics.huggingface.overrides import is_library_code
from ppl_metrics.utilities.exceptions import Diagnostic, UnsupportedStepError
from ppl_metrics.utilities.metric_names import truncate_name

_COLUMN_PREFIX = "ppl_metrics/"  # prefix of the batch key of an encoded column
_VALUE_BYTES = 1024  # size of each encoded value
_ORDER_TEST_BATCHES = 8  # the number of batches in which the row order of a tokenizing collator is tested

COLUMN_OPTIONS = ("group_by", "sample_id")
_PACKING_HINT = (
    "TRL's `packing=True` joins samples and drops their columns. Set `packing=False`, or `eval_packing=False` to use "
    "the option in evaluation only."
)
_COLLATOR_HINT = (
    "If the dataset has this column, then the collator reordered the samples or changed their token IDs. In that case, "
    "set `remove_unused_columns=False`, and return the column from the collator in its row order."
)

Loop = Literal["train", "eval"]


@dataclass
class ColumnCollator:
    """Adds dataset `columns`, which `data_collator` would drop or fail on, to its batches for `unpack_columns`.

    The values are encoded as uint8 tensors, because accelerate can send only tensors to other ranks.
    """

    data_collator: Callable[..., Any]
    columns: list[str]
    collate_preserves_order: bool  # `data_collator` is known to preserve the sample order
    hides_from_collator: bool
    keeps_returned_column: bool  # a column that `data_collator` returns stays in the batch
    # Columns are added only while `loop` runs. Otherwise nothing would remove them before the model's forward pass.
    loop: Loop
    running_loops: set[Loop]
    _tested_batch_count: int = 0
    _is_reordering: bool = False  # `data_collator` reordered a tested batch

    def __call__(self, features: list[Any]) -> Any:
        """Collate `features`, and add the encoded columns to the batch."""
        if not all(isinstance(feature, Mapping) for feature in features):
            return self.data_collator(features)
        columns = [column for column in self.columns if all(column in feature for feature in features)]
        values = {column: [feature[column] for feature in features] for column in columns}
        if self.hides_from_collator:
            features = [{key: feature[key] for key in feature if key not in self.columns} for feature in features]
        is_tokenized = all("input_ids" in feature for feature in features)
        samples = None
        if values and not self.collate_preserves_order:
            samples = [_to_bytes(f["input_ids"]) for f in features] if is_tokenized else self._tokenize_each(features)
        batch = self.data_collator(list(features))
        if not isinstance(batch, MutableMapping):
            return batch

        if samples is not None and not _is_in_order(samples, batch):
            if is_tokenized:
                values = {}  # the row order is unknown, so the labels could be misaligned
            elif all(map(_to_bytes(_get_token_ids(batch)).__contains__, samples)):  # otherwise the collator is random
                self._is_reordering = True
        if self._is_reordering:
            values = {}
        for column in [column for column in columns if column in batch]:
            if self.keeps_returned_column:
                values.pop(column, None)
            else:
                values[column] = batch.pop(column)  # already in row order
        if self.loop not in self.running_loops:
            return batch

        # accelerate slices all tensors of a batch identically, and a flattened batch has one row for all samples.
        first_tensor = next((value for value in batch.values() if isinstance(value, Tensor)), None)
        is_flattened = first_tensor is None or first_tensor.shape[:1] != (len(features),)
        for column, column_values in values.items():
            encoded = bytearray().join(map(_encode_value, column_values))
            row_count = 1 if is_flattened or len(column_values) != len(features) else len(features)
            batch[_COLUMN_PREFIX + column] = torch.frombuffer(encoded, dtype=torch.uint8).view(row_count, -1)
        return batch

    def _tokenize_each(self, features: list[Any]) -> list[bytes] | None:
        """Return the token IDs of each sample, collated alone, or None if the batch is not tested."""
        if self._tested_batch_count >= _ORDER_TEST_BATCHES or len(features) < 2:
            return None
        self._tested_batch_count += 1
        try:
            with preserve_rng_state(torch.device("cpu")):
                batches = [self.data_collator([copy.deepcopy(feature)]) for feature in features]
            return [_to_bytes(_get_token_ids(batch)) for batch in batches]
        except Exception:
            logging.getLogger(__name__).debug("Failed to collate a single sample.", exc_info=True)
            return None


def _get_token_ids(batch: Mapping[str, Any]) -> Any:
    return batch.get("input_ids", batch.get("labels"))


def _to_bytes(ids: Any) -> bytes:
    return np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids, dtype=np.int64).tobytes()


def _split_rows(batch: Mapping[str, Any], sample_count: int) -> list[bytes]:
    """Return the token IDs of each row, or of each document if the rows are packed and have `position_ids`."""
    rows, positions = _get_token_ids(batch), batch.get("position_ids")
    if not isinstance(rows, Tensor) or not rows.ndim:
        return []
    if len(rows) != sample_count and isinstance(positions, Tensor) and positions.shape == rows.shape:
        starts = (positions.flatten() == 0).nonzero().flatten()
        if len(starts) == sample_count:
            return [_to_bytes(document) for document in rows.flatten().tensor_split(starts[1:].tolist())]
    return [_to_bytes(row) for row in rows]


def _is_in_order(samples: list[bytes], batch: Mapping[str, Any]) -> bool:
    """Return whether `batch` has `samples` in order: one per row, padded or truncated, or packed. True without IDs."""
    rows = _split_rows(batch, len(samples))
    if len(rows) == len(samples):
        return all(sample in row or row in sample for sample, row in zip(samples, rows, strict=True))
    packed, offset = b"".join(rows), 0
    for sample in samples if rows else []:
        offset = packed.find(sample, offset)
        if offset < 0:
            return False
        offset += len(sample)
    return True


def _encode_value(value: Any) -> bytes:
    """Encode `value` as fixed-size JSON. Values other than integers and None are converted to strings."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, int | None):
        value = truncate_name(str(value), _VALUE_BYTES // 6 - 16)  # JSON uses up to six bytes per character
    return json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass").ljust(_VALUE_BYTES)


def unpack_columns(inputs: Any) -> Any:
    """Remove the encoded columns from `inputs`, and return a copy for the meter that has them as lists."""
    encoded_keys = [key for key in inputs if str(key).startswith(_COLUMN_PREFIX)] if isinstance(inputs, Mapping) else []
    if not encoded_keys:
        return inputs
    columns = {}
    for key in encoded_keys:
        rows = inputs.pop(key).cpu().view(-1, _VALUE_BYTES).numpy()
        columns[key.removeprefix(_COLUMN_PREFIX)] = [json.loads(row.tobytes()) for row in rows]
    return {**inputs, **columns}


def check_packing(trainer: Trainer, columns: dict[str, str]) -> None:
    """Raise if TRL's packing drops one of `columns`, which are keyed by option, from the evaluation data."""
    eval_packing = getattr(trainer.args, "eval_packing", None)
    is_packed = getattr(trainer.args, "packing", False) if eval_packing is None else eval_packing
    is_prepared = not (getattr(trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    if columns and is_packed and is_prepared and is_library_code(trainer.data_collator):
        option, column = next(iter(columns.items()))
        raise UnsupportedStepError(f"PerplexityTrainer cannot apply `{option}={column!r}`. {_PACKING_HINT}")


def add_column_hint(trainer: Trainer, diagnostic: Diagnostic) -> Diagnostic:
    """Add the Trainer's reason to a diagnostic about a column that is missing from the batch."""
    if diagnostic.invalidates not in COLUMN_OPTIONS or "is not in the batch" not in diagnostic.message:
        return diagnostic
    if getattr(trainer.args, "packing", False) or getattr(trainer.args, "eval_packing", False):
        return diagnostic._replace(message=_PACKING_HINT)
    if is_library_code(trainer.data_collator):
        return diagnostic
    return diagnostic._replace(message=f"{diagnostic.message} {_COLLATOR_HINT}")
