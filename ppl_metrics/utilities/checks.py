"""Validation of options, types, shapes and values, and the selection of scored tokens.

An invalid value on the host raises there. Reading any other value would stall the device or break a compiled graph,
so its check returns an error flag, which the metric classes read in `compute` and the functions turn into NaN.
"""

import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.func import debug_unwrap

Unit = Literal["nats", "bits"]
Average = Literal["token", "sequence"]
Stage = Literal["train", "val", "test"]

ArrayLike = Any  # a tensor, a NumPy array or a NumPy scalar
ErrorFlags = tuple[Tensor, ...]  # a bool scalar for each check whose values could not be read

INTEGER_DTYPES = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
)
PROBABILITIES_MESSAGE = (
    "Expected logits, but the input looks like probabilities: its rows are non-negative and sum to 1. Scoring them as "
    "logits would give an incorrect result. Pass the logits, or the logarithm of the probabilities."
)


class TokenSelection(NamedTuple):
    """The targets of a batch, and the arguments that select which of them are scored."""

    ids: Tensor
    mask: Tensor | None
    attention_mask: Tensor | None
    ignore_index: int | None
    shift: bool


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}, but got {value!r}.")


def check_selection(ignore_index: object, shift: object) -> None:
    check_choice("shift", shift, False, True)
    if ignore_index is None:
        return
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, Integral)):
        raise ValueError(
            f"`ignore_index` must be one integer or None, but got {ignore_index!r}. To ignore several ids, use `mask`."
        )


def detect_input_form(arguments: Mapping[str, object]) -> Literal["preds", "nll", "mean_nll"]:
    """Return which form of `update` the arguments have. A value of None counts as absent."""
    names = [name for name, value in arguments.items() if value is not None]
    if "mean_nll" in names or "tokens" in names:
        if sorted(names) == ["mean_nll", "tokens"]:
            return "mean_nll"
    elif "preds" in names and "target" in names and "nll" not in names:
        return "preds"
    elif "nll" in names and "preds" not in names:
        return "nll"
    raise ValueError(
        "Expected one of: logits (`preds`) and `target`; `nll`; or `mean_nll` and `tokens`, without a mask. "
        f"Got {', '.join(f'`{name}`' for name in names) or 'no arguments'}."
    )


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without importing that class, which takes 0.25 s."""
    return type(tensor) is not Tensor and hasattr(tensor, "placements")


def supports_float64(device: torch.device) -> bool:
    return device.type != "mps"


def is_host_readable(tensor: Tensor) -> bool:
    """Return whether its values can be read without a device sync, a graph break or a `torch.func` error."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and debug_unwrap(tensor) is tensor


def to_float64(tensor: Tensor) -> Tensor:
    """Cast to float64, on the CPU if the device does not support that dtype."""
    return (tensor if supports_float64(tensor.device) else tensor.cpu()).double()


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously to CUDA only. An asynchronous copy to MPS may outlive its source."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a tensor, but got {type(value).__name__}. Use `torch.as_tensor({name})`.")
    if is_dtensor(value):
        full_tensor: Tensor = value.full_tensor()  # type: ignore[attr-defined]
        return full_tensor
    return value


def as_floats(name: str, value: object) -> Tensor:
    floats = as_tensor(name, value)
    if not floats.is_floating_point():
        raise TypeError(f"`{name}` must be floating point, but got {floats.dtype}. Pass the model's raw output.")
    return floats


def as_logits(value: object) -> Tensor:
    """Validate `preds`, leaving a DTensor sharded."""
    if isinstance(value, Tensor) and is_dtensor(value) and value.is_floating_point():
        preds = value
    else:
        preds = as_floats("preds", value)
    if preds.ndim == 0 or preds.shape[-1] == 0:
        raise ValueError(f"`preds` must have shape [..., vocab_size], but got {list(preds.shape)}.")
    return preds


def as_linear_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    hidden = as_floats("hidden", hidden)
    weight = as_floats("weight", weight)
    if weight.ndim != 2 or not len(weight) or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"`weight` must have shape [vocab_size, features], as in `nn.Linear`, but got {list(weight.shape)} for "
            f"`hidden` of shape {list(hidden.shape)}. If it is transposed, pass `weight.T`."
        )
    if bias is None:
        return hidden, weight, None
    bias = as_floats("bias", bias)
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"`bias` must have shape [{len(weight)}] to match `weight`, but got {list(bias.shape)}.")
    return hidden, weight, bias


def as_byte_table(token_bytes: object) -> Tensor:
    """Validate `token_bytes` and return an int64 copy on the CPU, of shape [vocab_size]."""

    def format_message(actual: str) -> str:
        return (
            f"`token_bytes` must be a tensor or sequence with one non-negative integer per token id, but got {actual}. "
            "For a Hugging Face tokenizer, pass `token_byte_lengths(tokenizer)`."
        )

    try:
        table = torch.as_tensor(token_bytes, device="cpu")
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise TypeError(format_message(f"{reprlib.repr(token_bytes)} of type {type(token_bytes).__name__}")) from error
    if table.ndim != 1 or not len(table) or table.dtype not in INTEGER_DTYPES:
        raise ValueError(format_message(f"{table.dtype} of shape {list(table.shape)}"))
    table = table.long().clone()
    if (table < 0).any():
        raise ValueError(format_message(f"the value {table.min().item()}"))
    return table


def check_target(name: str, shape: torch.Size, target: Tensor, shift: bool) -> None:
    """Check that `target` holds one id for each vector of `name`, whose shape is `shape`."""
    if target.dtype not in INTEGER_DTYPES:
        raise TypeError(
            f"`target` must hold integer token ids of shape {list(shape[:-1])}, or probabilities in the shape of the "
            f"logits, but got {target.dtype} of shape {list(target.shape)}. For ids, pass `target.long()`."
        )
    if target.shape == shape[:-1]:
        return
    fix = "Pass one target per prediction."
    if len(shape) == 3 and target.shape == (shape[0], shape[2]):
        fix = f"For [batch, vocab_size, time], pass `{name}.transpose(1, 2)`."
    if _last_lengths_differ_by_one(target.shape, shape[:-1]):
        fix = "The lengths differ by one. Pass both tensors unsliced, with `shift=True`."
        if shift:
            fix = "The lengths differ by one. `shift=True` does the slicing, so pass both tensors unsliced."
    raise ValueError(
        f"`target` must have shape {list(shape[:-1])} to match `{name}` of shape {list(shape)}, but got "
        f"{list(target.shape)}. {fix}"
    )


def _last_lengths_differ_by_one(first: torch.Size, second: torch.Size) -> bool:
    return len(first) == len(second) > 0 and first[:-1] == second[:-1] and abs(first[-1] - second[-1]) == 1


def select_tokens(
    shape: torch.Size,
    device: torch.device,
    target: Tensor | None,
    ignore_index: int | None,
    shift: bool,
    mask: Tensor | None,
    attention_mask: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the mask of scored predictions and their int64 ids: [..., time], or [..., time - 1] under `shift`."""
    scored_shape = _shift_shape(shape) if shift else shape
    ids = None
    if target is not None:
        # The cast precedes the comparison, because 156 equals -100 in uint8.
        ids = (target[..., 1:] if shift else target).to(device, torch.int64)
    if ids is None or ignore_index is None:
        scored = torch.ones(scored_shape, dtype=torch.bool, device=device)
    else:
        scored = ids != ignore_index

    if mask is not None:
        mask = mask.to(device, torch.bool)
        scored = scored & (mask if mask.shape == scored_shape else mask[..., 1:])
    if attention_mask is not None:
        scored = scored & get_non_padding_mask(attention_mask.to(device, torch.bool), shift)
    return scored, ids


def _shift_shape(shape: torch.Size) -> torch.Size:
    if not shape:
        raise ValueError("`shift=True` needs a time axis, but got a single position. Pass [..., time] targets.")
    return torch.Size((*shape[:-1], max(shape[-1] - 1, 0)))


def get_non_padding_mask[Mask: (Tensor, NDArray[np.bool_])](attention_mask: Mask, shift: bool) -> Mask:
    """Under `shift`, require both a prediction's input and its target to be unpadded, which handles left padding."""
    return attention_mask[..., :-1] & attention_mask[..., 1:] if shift else attention_mask


def as_mask(name: str, value: object, shape: torch.Size, allows_shifted: bool = False) -> Tensor | None:
    """Validate an optional mask of `shape` or, if `allows_shifted`, one position shorter."""
    if value is None:
        return None
    mask = as_tensor(name, value)
    if mask.shape != shape and not (allows_shifted and mask.shape == _shift_shape(shape)):
        fix = "Check `shift`." if _last_lengths_differ_by_one(mask.shape, shape) else "Pass one value per position."
        raise ValueError(f"`{name}` must have shape {list(shape)}, but got {list(mask.shape)}. {fix}")
    return mask


def get_unshifted_shape(nll: Tensor, target: Tensor | None, shift: bool) -> torch.Size:
    """Validate `target` against `nll` and return its expected shape. `shift` never slices `nll` itself."""
    if nll.ndim == 0:
        raise ValueError(
            "`nll` must hold one NLL per token, but got a scalar. For a mean, pass `mean_nll` and `tokens`."
        )
    shape = torch.Size((*nll.shape[:-1], nll.shape[-1] + 1)) if shift else nll.shape
    if target is None:
        return shape
    if target.shape != shape:
        raise ValueError(
            f"`target` must have shape {list(shape)} to match `nll` of shape {list(nll.shape)} under "
            f"`shift={shift}`, but got {list(target.shape)}. Use `shift=True` if and only if `target` is one longer."
        )
    check_target("nll", torch.Size((*shape, 1)), target, shift)
    return shape


def to_tensor_or_float64(name: str, value: object) -> Tensor | np.float64:
    """Convert to a one-element tensor or a NumPy float."""
    if not isinstance(value, Tensor):
        if not hasattr(value, "__float__"):
            raise TypeError(f"`{name}` must be a number or a tensor, but got {type(value).__name__}.")
        return np.float64(np.asarray(value).item())
    if value.numel() != 1:
        raise ValueError(
            f"`{name}` must be one number, but got shape {list(value.shape)}. Pass per-token losses as `nll`."
        )
    if name == "tokens" and value.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(f"`tokens` is {value.dtype}, which rounds a count. Count in integers: `mask.bool().sum()`.")
    return as_tensor(name, value)


def to_scalar_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, int | float):  # torch.compile can trace these, but not a NumPy float
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    number = to_tensor_or_float64(name, value)
    if isinstance(number, Tensor):
        return number.reshape(())
    return to_scalar_tensor(name, float(number))


def _raise_or_flag(is_invalid: ArrayLike, format_message: Callable[[], str]) -> ErrorFlags:
    if isinstance(is_invalid, Tensor) and not is_host_readable(is_invalid):
        return (is_invalid.any(),)
    if is_invalid.any():
        raise ValueError(format_message())
    return ()


def check_mask(name: str, mask: ArrayLike) -> ErrorFlags:
    """Reject weights, segment ids and additive masks (0 to keep), which would be misinterpreted as a binary mask."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return ()
    is_invalid = (mask == 1) != (mask != 0)

    def format_message() -> str:
        return (
            f"`{name}` must hold only 0 and 1, but holds {mask[is_invalid][0].item()}. Pass a comparison that is true "
            f"at the scored positions, such as `{name} > 0`, or `{name} == 0` for an additive mask."
        )

    return _raise_or_flag(is_invalid, format_message)


def check_ids(ids: ArrayLike, scored: ArrayLike, size: int | None, table_name: str) -> ErrorFlags:
    """Check that the scored `ids` are valid indices into `table_name`, which has `size` entries."""
    clamped_ids = ids.clip(0, None if size is None else size - 1)
    if isinstance(ids, Tensor) and is_host_readable(ids) and torch.equal(clamped_ids, ids):
        return ()
    is_invalid = (clamped_ids != ids) & scored

    def format_message() -> str:
        limits = "" if size is None else f" (0 to {size - 1})"
        return (
            f"`target` holds {ids[is_invalid][0].item()}, which is outside {table_name}{limits}. If it is padding, "
            "pass it as `ignore_index` or exclude it with `mask`. Otherwise, check that the tokenizer fits the model."
        )

    return _raise_or_flag(is_invalid, format_message)


def check_token_count(tokens: ArrayLike) -> ErrorFlags:
    is_invalid = (tokens < 0) | (tokens % 1 != 0)
    return _raise_or_flag(is_invalid, lambda: f"`tokens` must be a non-negative integer, but got {tokens.item()}.")


def check_nll(name: str, nll: ArrayLike) -> ErrorFlags:
    return _raise_or_flag(
        nll < -0.01,  # an NLL of 0 may round to slightly below 0
        lambda: f"`{name}` must be non-negative, but holds {nll.min().item():.4g}. Negate log-probabilities first.",
    )


def check_distributions(mass: ArrayLike, scored: ArrayLike, dtype: torch.dtype, target: Tensor | None) -> ErrorFlags:
    """Check a soft target of `dtype` by its `mass`: the sum of each row, or NaN for a row with a negative entry."""
    tolerance = max(1e-3, 2 * torch.finfo(dtype).eps)
    sums_to_one = abs(mass - 1) <= tolerance
    is_invalid = ~sums_to_one & scored

    def format_message() -> str:
        actual = "does not"
        if target is not None:
            row = target[is_invalid.nonzero()[0].unbind()]
            actual = f"sums to {row.sum().item():.6g} with minimum {row.min().item():.6g}"
        return (
            f"A float `target` must hold probabilities, non-negative and summing to 1, but a row {actual}. Apply "
            "softmax to logits, or exclude the row with `mask`."
        )

    return _raise_or_flag(is_invalid, format_message)


def looks_like_probabilities(preds: Tensor) -> Tensor | bool:
    """Return whether the first rows are non-negative and sum to 1. Reading only a few keeps the cost negligible."""
    num_classes = preds.shape[-1]
    if not preds.numel() or num_classes == 1 or is_dtensor(preds):
        return False
    if is_host_readable(preds):
        first_values = preds.as_strided((min(8, num_classes),), preds.stride()[-1:]).tolist()
        if min(first_values) < 0 or sum(first_values) > 2:  # the usual case for logits
            return False
    rows = preds.detach()[(slice(2),) * (preds.ndim - 1)]
    tolerance = 0.01 if rows.numel() >= 16 else 1e-6  # a few logits may sum to about 1 by chance
    sums_to_one = (rows.sum(-1, dtype=torch.float32) - 1).abs() < tolerance
    return sums_to_one.all() & (rows >= 0).all()


def check_not_probabilities(preds: Tensor) -> ErrorFlags:
    is_invalid = looks_like_probabilities(preds)
    return () if is_invalid is False else _raise_or_flag(is_invalid, lambda: PROBABILITIES_MESSAGE)
