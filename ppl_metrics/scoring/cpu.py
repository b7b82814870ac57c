"""The Numba kernel, which reads each scored row once, and the threads that run it.

Exponents are taken relative to an offset, the target's logit: nll = log(1 + sum over j != target of
exp(x_j - x_target)). That needs no maximum. A row is read again, with its maximum as the offset, only on overflow or
catastrophic cancellation.

Logits are [outer, inner, vocab_size], with any strides on the first two axes. All other tensors are contiguous.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ppl_metrics.scoring import dispatch, simd
from ppl_metrics.scoring.reference import RowScores
from ppl_metrics.utilities import checks, torch_internals, transfer
from ppl_metrics.utilities.checks import TokenSelection

SIMD_CHECKSUM = 1099301898  # the CRC-32 of simd.py, because Numba keys its cache on the contents of this file alone
BLOCK_SIZE = 4096  # terms summed in float32 lanes before they join the float64 total
MIN_TASK_NUMEL = 1 << 19  # logits that amortize the cost of one task on another thread
TASKS_PER_THREAD = 8
MAX_CANCELLATION = 12  # the largest accepted ratio of a subtraction's operands to its result
# The tile size for transposed logits, whose vocabulary axis is strided:
TILE_ROWS = 2048
TILE_CLASSES = 8

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

MemoryLayout = tuple[int, int, int, int]
"""A tensor's address, outer stride, inner stride and element size, in bytes. Numba unboxes a plain tuple fastest."""

Array = Any
"""A NumPy array, or None for an output that is not requested, whose branches Numba then eliminates."""


def reduce_rows(logits: Tensor, target: Tensor | None, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    count = scored.numel()
    _, inner_size, vocab_size = logits.shape
    ids = distributions = mass = correct = entropy = None
    nll, other_sum, logit_offset = np.empty((3, count), np.float32)
    log_sum = other_sum  # log1p overwrites `other_sum` in place
    if target is not None and target.is_floating_point():
        distributions = target
        mass = np.empty(count, np.float32)
    elif target is not None:
        ids = target.numpy().ravel()
    if "accuracy" in logit_metrics:
        correct = np.empty(count, np.float32)
    if "entropy" in logit_metrics:
        entropy = np.empty(count, np.float32)
    inputs = (
        *_get_memory_layout(logits),
        *_get_memory_layout(distributions),
        inner_size,
        vocab_size,
        ids,
        scored.numpy().ravel(),
    )

    def reduce_range(start: int, stop: int) -> None:
        _reduce_rows(*inputs, nll, other_sum, logit_offset, correct, entropy, mass, start, stop)
        # One vectorized logarithm is faster than one call per row.
        log_sums = np.log1p(other_sum[start:stop], out=log_sum[start:stop])
        nll[start:stop] += log_sums if mass is None else log_sums * np.abs(mass[start:stop])
        if entropy is not None:
            entropy[start:stop] += log_sums

    _run_partitioned(reduce_range, count, numel_per_item=vocab_size)
    if mass is not None:
        mass[np.signbit(mass)] = np.nan  # the sign marks a row with a negative entry
    value = entropy if target is None else nll
    columns = (value, correct, entropy, mass, logit_offset, log_sum)
    shape = scored.shape
    return RowScores._make([None if column is None else torch.from_numpy(column.reshape(shape)) for column in columns])


def compute_small_nll(logits: Tensor, ids: Tensor, scored: Tensor) -> Tensor:
    """Return the NLL of [rows, vocab_size] or contiguous logits, passing addresses because call overhead dominates."""
    assert (ids.dtype, scored.dtype, scored.shape) == (torch.int64, torch.bool, ids.shape)
    ids, scored = ids.contiguous(), scored.contiguous()
    nll = torch.empty_like(ids, dtype=torch.float32)
    size, vocab_size = logits.element_size(), logits.shape[-1]
    layout = (logits.data_ptr(), 0, size * (logits.stride(0) if logits.ndim == 2 else vocab_size), size)
    tag = simd.get_dtype_tag(logits.dtype)
    _write_nll(layout, tag, vocab_size, ids.numel(), ids.data_ptr(), scored.data_ptr(), nll.data_ptr())
    return nll


def sum_nll(logits: Tensor, selection: TokenSelection) -> Tensor:
    """Return the four totals of `autograd.sum_token_nll`, or raise a `ValueError` for an invalid id or mask value."""
    target, mask, attention_mask, ignore_index, shift = selection
    step = int(shift)
    ids = target.numpy()[:, step:]
    scored = np.ones(ids.shape, bool) if ignore_index is None else ids != ignore_index
    if mask is not None:
        scored &= _to_bool_array("mask", mask)[:, step:]
    if attention_mask is not None:
        scored &= checks.get_non_padding_mask(_to_bool_array("attention_mask", attention_mask), shift)

    rows = ids.ravel(), scored.ravel()
    row_count, vocab_size = ids.size, logits.shape[2]
    layout, tag = _get_memory_layout(logits)
    inputs = (layout, tag, layout, None, scored.shape[1], vocab_size, *rows)  # `shift` omits each last position
    scores = np.empty((3, row_count), np.float32)
    range_totals = []

    def sum_range(start: int, stop: int) -> None:
        _reduce_rows(*inputs, scores[0], scores[1], scores[2], None, None, None, start, stop)
        range_totals.append(_sum_scores(*rows, scores, vocab_size, start, stop))

    _run_partitioned(sum_range, row_count, numel_per_item=vocab_size)
    nll_sum, count, invalid_count = map(math.fsum, zip(*range_totals, strict=True))  # independent of the order
    if invalid_count:
        checks.check_ids(*rows, vocab_size, "the vocabulary")
    return torch.from_numpy(np.array((nll_sum, count, 0.0, nll_sum / count if count else math.nan)))


def reduce_transposed(logits: Tensor, ids: Tensor, scored: Tensor) -> Tensor:
    """Return the NLL of logits that are contiguous along `inner`. Rows that need a second pass are not finite."""
    outer, inner_size, vocab_size = logits.shape
    other_sum = np.empty((outer, inner_size), np.float32)
    tile_count = math.ceil(inner_size / TILE_ROWS)  # in each outer row
    inputs = (*_get_memory_layout(logits), logits.stride(2), vocab_size, ids.numpy(), scored.numpy())
    task = functools.partial(_reduce_tiles, *inputs, other_sum, tile_count)
    _run_partitioned(task, outer * tile_count, numel_per_item=vocab_size * min(inner_size, TILE_ROWS))
    return torch.from_numpy(np.log1p(other_sum, out=other_sum))


def compute_gradient(logits: Tensor, distributions: Tensor | None, scored: Tensor, coefficients: Tensor) -> Tensor:
    """Return the gradient of `logits`, given each row's five `coefficients` for `simd.write_gradient`."""
    _, inner_size, vocab_size = logits.shape
    # NumPy requests huge pages. With small pages, page faults would dominate the run time.
    zeros = np.zeros(logits.shape, simd.get_dtype_tag(logits.dtype).dtype)
    out = torch.from_numpy(zeros).view(logits.dtype)
    inputs = (
        *_get_memory_layout(logits),
        *_get_memory_layout(distributions),
        inner_size,
        vocab_size,
        scored.numpy().ravel(),
    )
    task = functools.partial(_write_gradient_rows, out.data_ptr(), *inputs, coefficients.numpy().reshape(-1, 5))
    _run_partitioned(task, scored.numel(), numel_per_item=vocab_size)
    return out


def _to_bool_array(name: str, mask: Tensor) -> Array:
    values = transfer.to_numpy(mask)
    checks.check_mask(name, values)
    return values != 0


def _get_memory_layout(tensor: Tensor | None) -> tuple[MemoryLayout, simd.DtypeTag]:
    if tensor is None:
        return (0, 0, 0, 0), None
    size = tensor.element_size()
    outer_stride, inner_stride, _ = tensor.stride()
    return (tensor.data_ptr(), outer_stride * size, inner_stride * size, size), simd.get_dtype_tag(tensor.dtype)


def _run_partitioned(task: Callable[[int, int], None], count: int, numel_per_item: int) -> None:
    """Call `task(start, stop)` on ranges that partition `range(count)`, on several threads if it is large."""
    if count * numel_per_item <= MIN_TASK_NUMEL:
        task(0, count)
        return
    step = max(1, MIN_TASK_NUMEL // numel_per_item, count // (TASKS_PER_THREAD * torch.get_num_threads()))
    _run_in_threads(lambda start: task(start, min(start + step, count)), range(0, count, step))


def _jit(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(function, nogil=True, error_model="numpy")


@_jit
def _get_row_address(memory: MemoryLayout, outer: int, position: int) -> int:
    address, outer_bytes, inner_bytes, _ = memory
    return address + outer * outer_bytes + position * inner_bytes


@_jit
def _reduce_rows(
    logits: MemoryLayout,
    dtype_tag: simd.DtypeTag,
    soft_target: MemoryLayout,  # the target distributions, if there are any
    soft_tag: simd.DtypeTag,
    inner_size: int,
    vocab_size: int,
    ids: Array,
    scored: Array,
    nll: Array,
    other_sum: Array,
    logit_offsets: Array,
    correct: Array,
    entropy: Array,
    mass: Array,
    start: int,
    stop: int,
) -> None:
    """Reduce rows `start` to `stop`. The caller adds log1p(`other_sum`) to `nll` and `entropy`."""
    needs_only_nll = correct is None and entropy is None and mass is None
    logit_bytes = logits[3]
    soft_bytes = soft_target[3]
    outer, position = divmod(start, inner_size)
    for row in range(start, stop):
        address = _get_row_address(logits, outer, position)
        soft_address = _get_row_address(soft_target, outer, position)
        position += 1
        if position == inner_size:  # a division for each row would slow a small vocabulary
            position = 0
            outer += 1
        target = 0
        if ids is not None:
            target = min(max(ids[row], 0), vocab_size - 1)

        # `simd.SUMS` defines each sum. A row that is not scored keeps these initial values.
        target_logit = logit_offset = max_logit = min_probability = np.float32(0)
        exp_sum = weighted_sum = cross_sum = target_mass = 0.0
        tie_count = 1.0
        if scored[row]:
            target_logit = logit_offset = simd.read(address, dtype_tag, target)
            for attempt in range(2):
                exp_sum = tie_count = weighted_sum = cross_sum = target_mass = 0.0
                max_logit = np.float32(-np.inf)
                for column in range(0, vocab_size, BLOCK_SIZE):
                    block = address + column * logit_bytes
                    soft_block = soft_address + column * soft_bytes
                    length = min(BLOCK_SIZE, vocab_size - column)
                    if needs_only_nll and attempt == 0:
                        exp_sum += simd.sum_other_terms(block, dtype_tag, length, logit_offset, target - column)
                        tie_count = 1.0
                        continue
                    sums = simd.reduce_range(block, dtype_tag, soft_block, soft_tag, length, logit_offset)
                    exp_sum += sums[simd.OTHER_SUM]
                    tie_count += sums[simd.TIE_COUNT]
                    max_logit = max(max_logit, sums[simd.MAX_LOGIT])
                    weighted_sum += sums[simd.WEIGHTED_SUM]
                    cross_sum += sums[simd.CROSS_SUM]
                    target_mass += sums[simd.MASS]
                    min_probability = min(min_probability, sums[simd.MIN_PROBABILITY])

                # Entropy and soft-target NLL are differences, which cancel if the offset is far below the maximum.
                max_diff = max_logit - logit_offset
                is_precise = exp_sum < 1e38 and math.isfinite(logit_offset)
                if entropy is not None:
                    entropy_lower_bound = max_diff - weighted_sum / (exp_sum + tie_count)
                    is_precise &= max_diff <= MAX_CANCELLATION * entropy_lower_bound
                if mass is not None:
                    nll_lower_bound = target_mass * max_diff - cross_sum
                    is_precise &= max_diff <= MAX_CANCELLATION * nll_lower_bound
                if is_precise or attempt == 1:
                    break
                logit_offset = simd.reduce_range(address, dtype_tag, 0, None, vocab_size, logit_offset)[simd.MAX_LOGIT]

        other_sum[row] = exp_sum + (tie_count - 1) if math.isfinite(logit_offset) else np.nan
        logit_offsets[row] = logit_offset
        nll[row] = logit_offset - target_logit
        if mass is not None:
            nll[row] = -cross_sum
            mass[row] = -abs(target_mass) if min_probability < 0 else target_mass
        if entropy is not None:
            entropy[row] = -weighted_sum / (exp_sum + tie_count)
        if correct is not None:
            is_argmax = scored[row] and target_logit == max_logit
            if is_argmax and tie_count != 1:  # of several largest logits, `argmax` takes the first
                is_argmax = simd.reduce_range(address, dtype_tag, 0, None, target, target_logit)[simd.TIE_COUNT] == 0
            correct[row] = is_argmax


@_jit
def _write_nll(
    logits: MemoryLayout,
    tag: simd.DtypeTag,
    vocab_size: int,
    count: int,
    ids_address: int,
    scored_address: int,
    nll_address: int,
) -> None:
    ids = numba.carray(simd.to_pointer(ids_address), count, np.int64)
    scored = numba.carray(simd.to_pointer(scored_address), count, np.bool_)
    nll = numba.carray(simd.to_pointer(nll_address), count, np.float32)
    other_sum, offsets = np.empty_like(nll), np.empty_like(nll)
    _reduce_rows(
        logits, tag, logits, None, count, vocab_size, ids, scored, nll, other_sum, offsets, None, None, None, 0, count
    )
    for row in range(count):
        nll[row] += np.log1p(other_sum[row])


@_jit
def _sum_scores(
    ids: Array, scored: Array, scores: Array, vocab_size: int, start: int, stop: int
) -> tuple[float, int, int]:
    """Return the NLL sum of rows `start` to `stop`, their token count, and how many of those ids are invalid."""
    nll, other_sum = scores[0], scores[1]
    nll_sum = 0.0
    count = invalid_count = 0
    # One logarithm serves many rows: the sum of log1p(`other_sum`) is log1p(`product_minus_one`).
    product_minus_one = 0.0  # the factors are 1 + `other_sum`; omitting the 1 keeps tiny terms precise
    for row in range(start, stop):
        if not scored[row]:
            continue
        count += 1
        invalid_count += not 0 <= ids[row] < vocab_size
        nll_sum += nll[row]
        product_minus_one = product_minus_one * (1.0 + other_sum[row]) + other_sum[row]
        if product_minus_one > 1e250:  # a float32 factor cannot make it overflow
            nll_sum += math.log1p(product_minus_one)
            product_minus_one = 0.0
    return nll_sum + math.log1p(product_minus_one), count, invalid_count


@_jit
def _reduce_tiles(
    logits: MemoryLayout,
    dtype_tag: simd.DtypeTag,
    class_stride: int,
    vocab_size: int,
    ids: Array,
    scored: Array,
    other_sum: Array,
    tile_count: int,
    start: int,
    stop: int,
) -> None:
    class_bytes = class_stride * logits[3]
    scratch = np.empty((3, TILE_ROWS), np.float32)  # per row of a tile: logit offset, `other_sum`, tie count
    totals = np.empty((2, TILE_ROWS))  # `other_sum` and the tie count over all classes
    for tile in range(start, stop):
        outer = tile // tile_count
        first_row = tile % tile_count * TILE_ROWS
        address = _get_row_address(logits, outer, first_row)
        rows = min(TILE_ROWS, ids.shape[1] - first_row)
        for row in range(rows):
            target = min(max(ids[outer, first_row + row], 0), vocab_size - 1)
            scratch[0, row] = simd.read(address, dtype_tag, row + class_stride * target)
            totals[0, row] = 0
            totals[1, row] = -1  # the target ties with itself
        for column in range(0, vocab_size, TILE_CLASSES):
            class_count = min(TILE_CLASSES, vocab_size - column)
            simd.reduce_transposed(address + column * class_bytes, dtype_tag, rows, class_count, class_stride, scratch)
            for row in range(rows):
                totals[0, row] += scratch[1, row]
                totals[1, row] += scratch[2, row]
        for row in range(rows):
            exp_sum = totals[0, row] + totals[1, row] if math.isfinite(scratch[0, row]) else np.nan
            other_sum[outer, first_row + row] = exp_sum if scored[outer, first_row + row] else 0


@_jit
def _write_gradient_rows(
    out: int,
    logits: MemoryLayout,
    dtype_tag: simd.DtypeTag,
    soft_target: MemoryLayout,
    soft_tag: simd.DtypeTag,
    inner_size: int,
    vocab_size: int,
    scored: Array,
    coefficients: Array,
    start: int,
    stop: int,
) -> None:
    row_bytes = vocab_size * logits[3]
    for row in range(start, stop):
        if not scored[row]:
            continue
        outer, position = divmod(row, inner_size)
        address = _get_row_address(logits, outer, position)
        soft_address = _get_row_address(soft_target, outer, position)
        logit_offset, log_sum, a, b, c = coefficients[row]
        row_coefficients = (logit_offset, log_sum, a, b, c)
        simd.write_gradient(
            out + row * row_bytes, address, dtype_tag, soft_address, soft_tag, vocab_size, row_coefficients
        )


def _run_in_threads(task: Callable[[int], None], arguments: range) -> None:
    remaining = iter(arguments)  # a shared work queue, which balances the load
    thread_count = min(torch.get_num_threads(), len(arguments))
    if thread_count <= 1:
        _run_remaining(task, remaining)
    elif os.getpid() == dispatch.IMPORT_PID:  # OpenMP hangs in a forked child
        _run_on_intraop_threads(task, remaining, thread_count)
    else:
        futures = [
            _get_thread_pool(os.getpid()).submit(_run_remaining, task, remaining) for _ in range(thread_count - 1)
        ]
        _run_remaining(task, remaining)
        for future in futures:
            future.result()


def _run_remaining(task: Callable[[int], None], remaining: Iterator[int]) -> None:
    for argument in remaining:
        task(argument)


def _run_on_intraop_threads(task: Callable[[int], None], remaining: Iterator[int], thread_count: int) -> None:
    """Reuse torch's intra-op threads, which busy-wait after each operation and would compete with a second pool."""
    errors: list[BaseException] = []

    def run_worker(*_: object) -> None:
        try:
            _run_remaining(task, remaining)
        except BaseException as error:  # ctypes would swallow it, Ctrl-C included
            errors.append(error)

    _load_parallel_for()(*map(ctypes.c_int64, (0, thread_count, 1)), _Callback(run_worker), None)
    if errors:
        raise errors[0]
    _run_remaining(task, remaining)  # empty, unless `torch_parallel_for` failed


@functools.cache
def _load_parallel_for() -> Any:
    """Load `torch_parallel_for` from torch's stable C ABI."""
    return ctypes.CDLL(torch_internals.get_torch_library_path()).torch_parallel_for


@functools.cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return one pool per `pid`, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ppl_metrics")
