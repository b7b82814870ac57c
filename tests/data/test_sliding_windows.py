"""Tests of `SlidingWindows`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_metrics import SlidingWindows


@given(st.integers(2, 60), st.integers(1, 20), st.integers(1, 20))
def test_sliding_windows_score_all_but_first_token_once(length, size, stride):
    scored_ids = []
    for inputs, targets in SlidingWindows(list(range(100, 100 + length)), size, min(stride, size)):
        assert inputs.shape == targets.shape == (size,)
        assert inputs.min() >= 0
        is_scored = targets != -100
        assert is_scored.any()
        assert (inputs[is_scored] + 1 == targets[is_scored]).all()
        scored_ids += targets[is_scored].tolist()
    assert scored_ids == list(range(101, 100 + length))


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4), st.none() | st.integers(1, 12))
def test_sliding_windows_with_prefix_score_every_token_once(length, size, prefix_length, stride):
    prefix = [7, 8, 9, 10][: min(prefix_length, size)]
    stride = stride and min(stride, size - len(prefix) + 1)
    scored_ids = []
    for inputs, targets in SlidingWindows(list(range(100, 100 + length)), size, stride, prefix=prefix):
        assert inputs.shape == targets.shape == (size,)
        assert inputs[: len(prefix)].tolist() == prefix
        positions = (targets != -100).nonzero()[:, 0].tolist()
        assert positions[0] >= len(prefix) - 1
        for position in positions:
            context, target = inputs[len(prefix) : position + 1].tolist(), targets[position].item()
            assert context == list(range(target - len(context), target))
            scored_ids.append(target)
    assert scored_ids == list(range(100, 100 + length))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": 1}, "`prefix` must be one flat sequence"),
        ({"prefix": [None]}, "`prefix` must be one flat sequence"),
        ({"prefix": [-1]}, "non-negative"),
        ({"prefix": [1] * 4}, "at most size=3"),
        ({"prefix": [1, 2], "stride": 3}, "at most 2 .* skip tokens"),
        ({"prefix": [1], "tokens": []}, "at least 1"),
    ],
)
def test_sliding_windows_invalid_prefix_raises(options, message):
    with pytest.raises(ValueError, match=message):
        SlidingWindows(**{"tokens": [5, 6, 7], "size": 3} | options)


@pytest.mark.parametrize(
    "make_container",
    [
        torch.tensor,
        lambda ids: torch.tensor([ids]),
        lambda ids: torch.tensor(ids, dtype=torch.uint8),
        lambda ids: np.array(ids, dtype=">u2"),
        lambda ids: np.array(ids[::-1], dtype=np.uint64)[::-1],
    ],
)
def test_sliding_windows_container_types(make_container):
    inputs, targets = SlidingWindows(make_container([7, 8, 9, 200, 5]), 3)[-1]
    assert (inputs.tolist(), targets.tolist()) == ([200, 5, 0], [5, -100, -100])
    assert inputs.dtype == targets.dtype == torch.int64


def test_sliding_windows_read_large_memmap_lazily(tmp_path):
    tokens = np.memmap(tmp_path / "tokens.bin", np.uint16, "w+", shape=(2**33,))  # a sparse file
    tokens[-1] = 50000
    windows = SlidingWindows(tokens, 1024)
    assert len(windows) == 2**23
    assert windows[-1][1][-2:].tolist() == [50000, -100]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], 2, 3), "skip tokens"),
        (([1, 2, 3], 0), "stride <= size"),
        (([1], 2), "at least 2"),
        (([], 2), "at least 2"),
        (([1.0, 2.0], 2), "integer ids"),
        ((torch.zeros(2, 5).long(), 2), "flat sequence"),
        (("some text", 2), "got str"),
    ],
)
def test_sliding_windows_invalid_arguments_raise(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SlidingWindows(*arguments)
