"""Sliding windows over a text that is longer than the model's context length."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

__all__ = ["SlidingWindows"]

IGNORE_INDEX = -100

TokenIds = Sequence[int] | Tensor | NDArray[np.integer]


class SlidingWindows(Dataset[tuple[Tensor, Tensor]]):
    """A dataset of `(inputs, targets)` windows, in which every token after the first is a target exactly once.

    Both tensors have shape [size]. A target is -100 if an earlier window scored it, if it is part of `prefix`, or if
    it is past the end. With a `prefix`, the first token is a target too.

    Args:
        tokens: The token ids, as a list, tensor, NumPy array or memmap. They are read one window at a time.
        size: The window length, including `prefix`.
        stride: The offset between consecutive windows. The default and maximum is the number of targets that fit in a
            window: `size`, minus 1 for each `prefix` id after the first.
        prefix: The ids with which every window starts, such as `[tokenizer.bos_token_id]`.

    Raises:
        TypeError: If `tokens` has an unsupported type.
        ValueError: If `tokens` has no target or is not a flat sequence of integers, if `stride` is out of range, or if
            `prefix` is not a sequence of at most `size` ids.

    >>> [targets.tolist() for _, targets in SlidingWindows([10, 11, 12, 13, 14], size=3, stride=2)]
    [[11, 12, 13], [-100, 14, -100]]
    >>> [tensor.tolist() for tensor in SlidingWindows([10, 11, 12, 13, 14], size=3, prefix=[1])[0]]
    [[1, 10, 11], [10, 11, 12]]
    """

    def __init__(self, tokens: TokenIds, size: int, stride: int | None = None, *, prefix: TokenIds = ()) -> None:
        stride_or_size = size if stride is None else stride
        if (
            not all(isinstance(number, Integral) for number in (size, stride_or_size))
            or not 1 <= stride_or_size <= size
        ):
            raise ValueError(
                f"`size` and `stride` must be integers with 1 <= stride <= size, but got size={size!r} and "
                f"stride={stride!r}. A longer stride would skip tokens."
            )
        self.prefix = _to_id_tensor("prefix", prefix)
        if len(self.prefix) > size or (self.prefix < 0).any():
            raise ValueError(f"`prefix` must be at most size={size} non-negative ids, but got {self.prefix.tolist()}.")
        self._ignored_count = max(0, len(self.prefix) - 1)  # the positions whose target is part of the prefix
        max_stride = size - self._ignored_count
        if stride is not None and stride > max_stride:
            raise ValueError(
                f"`stride` must be at most {max_stride} with size={size} and {len(self.prefix)} `prefix` ids, but got "
                f"{stride}. A longer stride would skip tokens."
            )
        if not isinstance(tokens, list | tuple | range | Tensor | np.ndarray):
            raise TypeError(f"`tokens` must be a list, tensor or array of ids, but got {type(tokens).__name__}.")
        is_batch_of_one = len(tokens) == 1 and np.ndim(tokens[0]) == 1  # as a tokenizer returns it
        self.tokens: Any = tokens[0] if is_batch_of_one else tokens
        self.size = int(size)
        self.stride = int(max_stride if stride is None else stride)
        min_count = 1 if len(self.prefix) else 2
        token_count = len(self._read_window(0)) - len(self.prefix)
        if token_count < min_count:
            raise ValueError(f"Expected at least {min_count} `tokens`, so that one is scored, but got {token_count}.")

    def __len__(self) -> int:
        remaining_token_count = max(0, len(self.prefix) + len(self.tokens) - 1 - self.size)
        return 1 + math.ceil(remaining_token_count / self.stride)

    @override
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[index]  # normalizes a negative index, and raises IndexError if out of range
        window = self._read_window(index * self.stride)  # [size + 1], or shorter at the end of the text
        inputs = torch.zeros(self.size, dtype=torch.int64)
        targets = torch.full((self.size,), IGNORE_INDEX)
        inputs[: len(window)] = window[: self.size]
        targets[: len(window) - 1] = window[1:]
        targets[: self.size - self.stride if index > 0 else self._ignored_count] = IGNORE_INDEX
        return inputs, targets

    def _read_window(self, start: int) -> Tensor:
        token_slice = self.tokens[start : start + self.size + 1 - len(self.prefix)]
        return torch.cat([self.prefix, _to_id_tensor("tokens", token_slice)])


def _to_id_tensor(name: str, ids: TokenIds) -> Tensor:
    array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    has_integers = array.dtype.kind in "iu" or array.size == 0
    if array.ndim != 1 or not has_integers:
        raise ValueError(
            f"`{name}` must be one flat sequence of integer ids, but got {array.ndim}-dimensional {array.dtype}. "
            "Pass the tokenizer's ids as one list."
        )
    return torch.from_numpy(array.astype(np.int64))
