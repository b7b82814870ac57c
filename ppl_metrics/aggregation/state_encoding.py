"""The limits of saved state, and its encoding as plain containers and as a JSON tensor."""

import base64
import json
import reprlib
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_metrics.aggregation.metric_states import Array, MetricState, StateValue

MAX_JSON_BYTES = 128 << 20
MAX_JSON_VALUES = 2_000_000  # strings, and separately commas and brackets
MAX_JSON_DEPTH = 32
MAX_ENTRIES = 50_000  # of each table and list of records
MAX_METRIC_BYTES = 64 << 20  # of the states of all `metrics`, as `measure_metric_state` counts them
BYTES_PER_ARRAY = 512  # so that `MAX_METRIC_BYTES` also limits the number of arrays

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_NON_BRACKETS = bytes(sorted(set(range(256)) - set(b"[]{}")))


def check_limit(description: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"Expected at most {limit:,} {description}, but got {count:,}.")


def check_container(name: str, value: Any, container_type: type[Sized], limit: int = MAX_ENTRIES) -> Any:
    """Return `value`, after checking its type and length."""
    if not isinstance(value, container_type):
        raise TypeError(f"Expected a {container_type.__name__} as {name}, but got {reprlib.repr(value)}.")
    check_limit(f"entries in {name}", len(value), limit)
    return value


def encode_state(state: dict[str, Any]) -> Tensor:
    """Encode `state` as a uint8 tensor of JSON: safetensors and code that maps over a `state_dict` need tensors."""
    return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)


def parse_state(state: Tensor | str) -> Any:
    """Parse a JSON tensor or string. The limits are checked first, as parsed JSON takes many times its size."""
    check_limit("bytes", len(state) if isinstance(state, str) else state.numel(), MAX_JSON_BYTES)
    data = state.encode() if isinstance(state, str) else state.to("cpu", torch.uint8).numpy().tobytes()
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check_limit("strings", unescaped.count(b'"') // 2, MAX_JSON_VALUES)
    structure = b"".join(unescaped.split(b'"')[::2])  # without the strings
    check_limit("commas and brackets", sum(map(structure.count, (b",", b"[", b"{", b"]", b"}"))), MAX_JSON_VALUES)
    brackets = np.frombuffer(structure.translate(None, _NON_BRACKETS), np.uint8)
    depths = np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum()
    check_limit("levels of nesting", int(depths.max(initial=0)), MAX_JSON_DEPTH)
    return json.loads(data.decode())


def measure_metric_state(state: MetricState) -> int:
    return sum(array.nbytes + BYTES_PER_ARRAY for value in state.values() for array in value.arrays)


def serialize_metric_state(state: MetricState) -> dict[str, Any]:
    """Return the reduction and the arrays of each state. An array is [dtype, shape, little-endian bytes in base64]."""
    return {
        name: {"reduction": value.reduction, "arrays": [_serialize_array(array) for array in value.arrays]}
        for name, value in state.items()
    }


def deserialize_metric_state(saved: Any) -> MetricState:
    """Invert `serialize_metric_state`. Raise TypeError or ValueError for malformed input."""
    state = {}
    byte_count = 0
    for name, value in check_container("a metric's state", saved, dict).items():
        arrays = []
        for dtype, shape, data in value["arrays"]:
            byte_count += BYTES_PER_ARRAY + len(data) * 3 // 4 - 2  # base64 has up to 2 bytes of padding
            check_limit("bytes of metric state", byte_count, MAX_METRIC_BYTES)
            if dtype not in _DTYPES:
                raise ValueError(f"Expected a dtype in {_DTYPES}, but got {reprlib.repr(dtype)}.")
            array = np.frombuffer(base64.b64decode(data, validate=True), np.dtype(dtype).newbyteorder("<"))
            arrays.append(array.astype(dtype).reshape(check_container("a shape", shape, list, limit=64)))
        state[name] = StateValue(value["reduction"], (arrays,))
    return state


def _serialize_array(array: Array) -> list[Any]:
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return [array.dtype.name, list(array.shape), base64.b64encode(data).decode()]
