"""Selects the kernel for a device, dtype and memory layout. reference.py documents the arguments."""

import functools
import importlib
import logging
import os
import warnings
from types import ModuleType

import torch
from torch import Tensor, nn

from ppl_metrics.scoring import reference
from ppl_metrics.scoring.reference import RowScores
from ppl_metrics.utilities import checks, torch_internals
from ppl_metrics.utilities.exceptions import PerplexityWarning

logger = logging.getLogger(__name__)

MIN_KERNEL_NUMEL = 1 << 15  # below this many logits, call overhead dominates
CPU_COPY_NUMEL = 1 << 20  # logits per chunk when the vocabulary axis is strided

IMPORT_PID = os.getpid()  # recorded here because cpu.py is imported lazily, possibly after a fork
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def score_rows(
    logits: Tensor,
    target: Tensor | None,
    scored: Tensor,
    logit_metrics: tuple[str, ...] = (),
    min_kernel_numel: int = MIN_KERNEL_NUMEL,
    needs_normalizer: bool = False,
) -> RowScores:
    """Score each row without a gradient.

    On a CPU, the kernels for anything but the NLL of ids are only compiled from `min_kernel_numel` logits. The CPU fast
    paths return only `nll`. `needs_normalizer` disables them.
    """
    has_ids = target is not None and not target.is_floating_point()
    needs_only_nll = has_ids and logits.is_cpu and not logit_metrics and not needs_normalizer

    numel = logits.numel()
    if numel < (min_kernel_numel if logits.is_cpu and not needs_only_nll else 1):
        return reference.reduce_rows(logits, target, scored, logit_metrics)

    kernel = _get_kernel(logits, target, logit_metrics) if type(scored) is Tensor else None
    if kernel is None:
        return reference.reduce_rows(logits, target, scored, logit_metrics)

    if needs_only_nll and numel < MIN_KERNEL_NUMEL and _has_evenly_spaced_rows(logits):
        return RowScores(kernel.compute_small_nll(logits, target, scored))
    if _has_kernel_layout(logits, target):
        if target is not None:
            target = target.contiguous() if has_ids else _view_as_3d(target)
        scores: RowScores = kernel.reduce_rows(_view_as_3d(logits), target, scored.contiguous(), logit_metrics)
        return scores
    if target is not None and needs_only_nll and _is_transposed(logits):
        return RowScores(_score_transposed(kernel, logits, target, scored))
    return _score_contiguous_chunks(logits, target, scored, logit_metrics)


def score_traced_rows(
    logits: Tensor, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...], needs_normalizer: bool = False
) -> RowScores:
    """Score as `score_rows` does, inside a step that torch.compile may be tracing."""
    if torch.compiler.is_compiling():
        return reference.score_rows_fusable(logits, ids, scored, logit_metrics)
    return score_rows(logits, ids, scored, logit_metrics, min_kernel_numel=1, needs_normalizer=needs_normalizer)


def get_sum_kernel(logits: Tensor, ids: Tensor, needs_gradient: bool) -> ModuleType | None:
    """Return the kernel that can select, score and sum the rows of `logits`, if there is one."""
    is_supported = not needs_gradient if logits.is_cpu else checks.supports_float64(logits.device)
    if not is_supported or logits.ndim < 2 or not logits.numel():
        return None
    return _get_kernel(logits, ids, ()) if _is_viewable_as_3d(logits) else None


def get_gradient_kernel(logits: Tensor, target: Tensor | None) -> ModuleType | None:
    """Return the compiled kernel that scored `logits`, if it also supports their gradient."""
    if logits.numel() < MIN_KERNEL_NUMEL or not _has_kernel_layout(logits, target):
        return None
    return _get_kernel(logits, target, get_default_logit_metrics(target), checks_gradient=True)


def compute_kernel_gradient(
    kernel: ModuleType, logits: Tensor, target: Tensor | None, scored: Tensor, scores: RowScores, grad_output: Tensor
) -> Tensor:
    """Return the gradient of `scores.nll` with respect to `logits`. `grad_output` is [...].

    For ids, soft targets and entropy alike it is p * (a + b * log p) + c * target, where p is the row's softmax.
    """
    a = b = c = torch.zeros_like(grad_output)
    distributions = None
    if target is None:
        assert scores.entropy is not None
        a = -grad_output * scores.entropy
        b = -grad_output
    elif scores.mass is not None:
        a = grad_output * scores.mass
        c = -grad_output
        distributions = _view_as_3d(target)
    else:
        a = grad_output

    coefficients = torch.stack([*scores.normalizer, a, b, c], dim=-1)  # [..., 5]
    gradient: Tensor = kernel.compute_gradient(_view_as_3d(logits), distributions, scored.contiguous(), coefficients)
    gradient = gradient.view(logits.shape)
    if target is None or distributions is not None:
        return gradient

    # The target's own entry is p - 1, which `expm1` keeps exact for a confident row.
    target_gradient = (grad_output * (-scores.nll).expm1()).where(scored, 0.0)
    rows = torch.arange(target.numel(), device=target.device)  # `scatter_` would copy 16-bit values to float32
    gradient.view(len(rows), -1)[rows, target.flatten()] = target_gradient.flatten().to(gradient.dtype)
    return gradient


def get_default_logit_metrics(target: Tensor | None) -> tuple[str, ...]:
    """Return the outputs that `target` implies: entropy if it is None."""
    return ("entropy",) if target is None else ()


# Layouts


def _has_kernel_layout(logits: Tensor, target: Tensor | None) -> bool:
    if target is not None and target.is_floating_point():
        return _is_viewable_as_3d(logits) and _is_viewable_as_3d(target)
    return _is_viewable_as_3d(logits)


def _has_evenly_spaced_rows(logits: Tensor) -> bool:
    return logits.is_contiguous() or (logits.ndim == 2 and logits.stride(1) == 1)


def _is_viewable_as_3d(rows: Tensor) -> bool:
    """Return whether `rows` can be viewed as [outer, inner, vocab_size] with a contiguous last axis."""
    return rows.is_contiguous() or (rows.stride(-1) == 1 and rows.ndim <= 3)


def _view_as_3d(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 3 else rows.view(1, -1, rows.shape[-1])


def _view_channels_first(logits: Tensor) -> Tensor:
    """View `logits` as [outer, vocab_size, ...], the memory order of a convolutional head."""
    if logits.ndim == 2:
        return logits.mT.unsqueeze(0)
    return logits.movedim(-1, 1)


def _is_transposed(logits: Tensor) -> bool:
    """Return whether the logits of one class are contiguous, as in [batch, vocab_size, time]."""
    if logits.ndim < 2:
        return False
    one_class = _view_channels_first(logits)[0, 0]
    return one_class.is_contiguous() and one_class.numel() >= 8


def _score_transposed(kernel: ModuleType, logits: Tensor, ids: Tensor, scored: Tensor) -> Tensor:
    transposed = _view_channels_first(logits).flatten(2).mT  # [outer, inner, vocab_size], contiguous along `inner`
    rows = transposed.shape[:2]
    nll: Tensor = kernel.reduce_transposed(transposed, ids.reshape(rows), scored.reshape(rows)).view(scored.shape)
    overflowed = ~nll.isfinite()
    if overflowed.any():
        nll[overflowed] = score_rows(logits[overflowed], ids[overflowed], scored[overflowed], min_kernel_numel=1).nll
    return nll


def _score_contiguous_chunks(
    logits: Tensor, target: Tensor | None, scored: Tensor, logit_metrics: tuple[str, ...]
) -> RowScores:
    """Score logits with a strided vocabulary axis, by copying a few rows at a time."""
    limit = CPU_COPY_NUMEL if logits.is_cpu else reference.ACCELERATOR_CHUNK
    # One buffer serves every chunk, because the allocator would keep many of the freed ones.
    buffer = logits.new_empty(min(logits.numel(), max(limit, logits.shape[-1])))
    columns: dict[str, Tensor] = {}
    for rows in reference.iterate_row_chunks(logits.shape, limit):
        chunk = logits[rows]
        dense_chunk = buffer[: chunk.numel()].view(chunk.shape).copy_(chunk)
        dense_target = None if target is None else target[rows].contiguous()
        scores = score_rows(dense_chunk, dense_target, scored[rows], logit_metrics, 1, needs_normalizer=True)
        for name, values in scores._asdict().items():
            if values is None:
                continue
            if name not in columns:
                columns[name] = values.new_empty(scored.shape)
            columns[name][rows] = values
    return RowScores(**columns)


# Kernel selection and verification


def _get_kernel(
    logits: Tensor, target: Tensor | None, logit_metrics: tuple[str, ...], checks_gradient: bool = False
) -> ModuleType | None:
    if torch_internals.is_in_func_transform() or logits.is_neg():  # the memory does not hold the values
        return None
    # A Tensor subclass may have no storage.
    if type(logits) not in (Tensor, nn.Parameter) or logits.dtype not in _KERNEL_DTYPES:
        return None
    if target is not None and (type(target) is not Tensor or target.dtype not in (*_KERNEL_DTYPES, torch.int64)):
        return None
    target_dtype = None if target is None else target.dtype
    return _load_verified_kernel(logits.device, logits.dtype, target_dtype, logit_metrics, checks_gradient)


@functools.cache
def _load_verified_kernel(
    device: torch.device,
    dtype: torch.dtype,
    target_dtype: torch.dtype | None,
    logit_metrics: tuple[str, ...],
    checks_gradient: bool,
) -> ModuleType | None:
    """Return the device's kernel module, if it compiles and agrees with the reference implementation."""
    if device.type not in ("cpu", "cuda"):
        return None
    try:
        kernel = importlib.import_module(f"{__package__}.{device.type}")
        logits, target, scored = _make_probe_batch(device, dtype, target_dtype)
        actual = kernel.reduce_rows(logits, target, scored, logit_metrics)
        expected = reference.reduce_rows(logits, target, scored, logit_metrics)
        for name in ("nll", "correct", "entropy"):
            _check_agreement(getattr(actual, name), getattr(expected, name), tolerance=1e-4)

        if checks_gradient:
            grad_output = scored.float()
            expected_gradient, _ = reference.compute_gradients(logits, target, scored, grad_output)
            actual_gradient = compute_kernel_gradient(kernel, logits, target, scored, actual, grad_output)
            _check_agreement(actual_gradient, expected_gradient, tolerance=0.02)
    except Exception as error:
        logger.debug("The %s kernel failed verification.", device.type, exc_info=True)
        message = f"ppl_metrics falls back to a slower kernel for {dtype} on {device}. The fast one raised {error!r}."
        warnings.warn(message, PerplexityWarning, stacklevel=1)
        return None
    return kernel


def _make_probe_batch(
    device: torch.device, dtype: torch.dtype, target_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return strided logits of an odd width, a target and a mask, without consuming random numbers."""
    values = torch.arange(2 * 4 * 4203.0, device=device).sin() * 4
    logits = values.to(dtype).view(2, 4, -1)[:, 1:, :4201]
    logits[0, 0, 5] = 120  # forces a second pass over this row
    ids = torch.tensor([[7, 0, 4200], [11, 4100, 2]], device=device)
    scored = ids != 2
    if target_dtype is None:
        return logits, None, scored
    if target_dtype == torch.int64:
        return logits, ids, scored
    return logits, logits.flip(1).float().softmax(-1).to(target_dtype), scored


def _check_agreement(actual: Tensor | None, expected: Tensor | None, tolerance: float) -> None:
    if expected is None:
        return
    if actual is None or not torch.allclose(actual, expected, rtol=tolerance, atol=1e-5):
        raise ArithmeticError("The kernel's values differ from the reference implementation's.")
