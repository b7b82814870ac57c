"""Convert every input form to per-token negative log-likelihoods (NLLs), and validate them on the device or host."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ppl_metrics import scoring
from ppl_metrics.scoring import RowScores, sharded
from ppl_metrics.utilities import checks, transfer
from ppl_metrics.utilities.checks import ArrayLike, Average, ErrorFlags

InputForm = Literal["preds", "nll", "mean_nll", "linear", "entropy"]  # the first three are the forms of `update`


class TokenLosses(NamedTuple):
    """The differentiable NLLs of one batch, per position, or as scalars if only their sum is known."""

    nll: Tensor  # in nats; 0 where not scored
    weight: Tensor  # each NLL's term in the denominator of the mean: a bool mask, a token count or a byte count
    ids: Tensor | None = None
    error_flags: ErrorFlags = ()

    def compute_sums(self, average: Average = "token") -> tuple[Tensor, Tensor]:
        """Return the float64 numerator and denominator of the mean. Both are 0 if an error flag is set."""
        nll, weight = self.nll, self.weight
        if not checks.supports_float64(nll.device):
            nll, weight = nll.cpu(), weight.cpu()
        if average == "sequence":
            if weight.dtype != torch.bool:
                raise ValueError('`average="sequence"` needs per-token NLLs, but got `mean_nll`. Pass `nll` instead.')
            lengths = weight.sum(-1)
            nll = nll.sum(-1, dtype=torch.float64) / lengths.clamp(min=1)
            weight = lengths.clamp(max=1)  # each sequence with a scored token counts once
        total, count = nll.sum(dtype=torch.float64), weight.sum(dtype=torch.float64)
        if self.error_flags:
            has_error = self.combine_error_flags(total.device)
            return torch.where(has_error, 0.0, total), torch.where(has_error, 0.0, count)
        return total, count

    def combine_error_flags(self, device: torch.device) -> Tensor:
        return torch.stack(self.error_flags).any().to(device)

    def weight_by_bytes(self, token_bytes: Tensor) -> "TokenLosses":
        """Weight each token by its byte count. Tokens of 0 bytes are excluded from both sums."""
        if self.ids is None:
            raise ValueError("Bits per byte needs the id of each scored token, but got none. Pass ids as `target`.")
        error_flags = self.error_flags + checks.check_ids(self.ids, self.weight, len(token_bytes), "`token_bytes`")
        byte_counts = token_bytes.to(self.ids.device)[self.ids.clamp(0, len(token_bytes) - 1)]
        return TokenLosses(self.nll.where(byte_counts > 0, 0.0), self.weight * byte_counts, self.ids, error_flags)


class HostLosses(NamedTuple):
    """The host arrays of one batch, with a value at every position, scored or not."""

    nll: NDArray[np.floating]
    scored: NDArray[np.bool_]
    ids: NDArray[np.int64] | None = None
    correct: NDArray[np.floating] | None = None
    entropy: NDArray[np.floating] | None = None


class DeferredLosses:
    """Scores a batch while its logits are alive. Types and shapes are checked immediately, and values in `validate`.

    By default, copy `tensors` to the host and then call `to_host_losses` or `to_host_sums`. With `on_device=True`, the
    NLLs are differentiable and `to_token_losses` returns them.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        ignore_index: int | None,
        shift: bool,
        logit_metrics: tuple[str, ...] = (),
        *,
        form: InputForm | None = None,
        on_device: bool = False,
    ) -> None:
        self.form = form or checks.detect_input_form(arguments)
        self.shift = shift
        self.num_classes: int | None = None
        self.tensors: dict[str, Any] = {}
        self._on_device = on_device
        self._input_flags: ErrorFlags = ()
        if self.form == "mean_nll":
            convert = checks.to_scalar_tensor if on_device else checks.to_tensor_or_float64
            self.tensors = {name: convert(name, arguments[name]) for name in ("mean_nll", "tokens")}
            return

        target = arguments.get("target")
        if target is not None or self.form in ("preds", "linear"):
            target = checks.as_tensor("target", target)
        soft_target = None
        if self.form == "nll":
            inputs = checks.as_floats("nll", arguments["nll"])
            shape = checks.get_unshifted_shape(inputs, target, shift)
        else:
            is_linear = self.form == "linear"
            inputs = arguments["hidden"] if is_linear else checks.as_logits(arguments["preds"])
            shape = inputs.shape[:-1]
            self.num_classes = len(arguments["weight"]) if is_linear else inputs.shape[-1]
            if on_device and not is_linear and (inputs.is_cpu or torch.compiler.is_compiling()):
                self._input_flags = checks.check_not_probabilities(inputs)
            if target is not None and not is_linear and target.is_floating_point() and target.shape == inputs.shape:
                soft_target, target = target, None
            elif target is not None:
                checks.check_target("hidden" if is_linear else "preds", inputs.shape, target, shift)

        # The kernels skip unscored rows. To save launches, `to_host_losses` applies `attention_mask` on the host.
        mask = checks.as_mask("mask", arguments.get("mask"), shape, allows_shifted=shift)
        attention_mask = checks.as_mask("attention_mask", arguments.get("attention_mask"), shape)
        scored, ids = checks.select_tokens(
            shape, inputs.device, target, ignore_index, shift, mask, attention_mask if on_device else None
        )
        self.tensors = {"scored": scored, "ids": ids if on_device or ids is None else ids.contiguous()}
        for name, value in (("mask", mask), ("attention_mask", attention_mask)):
            if value is not None:
                self.tensors[name] = value.to(inputs.device) if on_device else value

        if self.form == "nll":
            self.tensors["nll"] = torch.where(scored, inputs, 0.0) if on_device else inputs
        elif self.form == "entropy":
            self.tensors["nll"] = scoring.entropy(inputs, scored)
        elif soft_target is not None:
            self._score_soft_target(checks.as_tensor("preds", inputs), soft_target.to(inputs.device))
        else:
            self._score_ids(inputs, arguments, logit_metrics)

    def _score_soft_target(self, logits: Tensor, target: Tensor) -> None:
        self._target_dtype = target.dtype
        if self.shift:
            logits, target = logits[..., :-1, :], target[..., 1:, :]
        if self._on_device:
            nll, mass = scoring.soft_target_nll(logits, target, self.tensors["scored"])
            self.tensors.update(nll=nll, mass=mass, soft_target=target)
        else:
            scores = scoring.score_rows(logits.detach(), target.detach(), self.tensors["scored"])
            self.tensors.update(nll=scores.nll, mass=scores.mass)

    def _score_ids(self, inputs: Tensor, arguments: dict[str, Any], logit_metrics: tuple[str, ...]) -> None:
        """Score logits [..., vocab_size], or hidden states [..., features] in the "linear" form."""
        ids, scored = self.tensors["ids"], self.tensors["scored"]
        if self._on_device:
            assert self.num_classes is not None
            ids = ids.clamp(0, self.num_classes - 1)  # the differentiable kernels index with every id
        else:
            inputs = inputs.detach()
        # The gradient of sliced logits would be a second buffer of their size, and slicing may gather a DTensor's
        # shards. In those cases, `shift` leaves the last position unscored instead.
        avoids_slice = checks.is_dtensor(inputs) or (inputs.requires_grad and torch.is_grad_enabled())
        is_padded = self.shift and avoids_slice and self.form == "preds" and inputs.shape[-2] > 0
        if is_padded:
            ids, scored = F.pad(ids, (0, 1)), F.pad(scored, (0, 1))
        elif self.shift:
            inputs = inputs[..., :-1, :]

        if self.form == "linear":
            scores = RowScores(scoring.linear_token_nll(inputs, arguments["weight"], arguments["bias"], ids, scored))
        elif self._on_device:
            scores = RowScores(scoring.token_nll(inputs, ids, scored))
        elif checks.is_dtensor(inputs):
            scores = sharded.score_rows(inputs, ids, scored, logit_metrics)
        else:
            scores = scoring.score_rows(inputs, ids, scored, logit_metrics, min_kernel_numel=1)
        for name, values in (("nll", scores.nll), ("correct", scores.correct), ("entropy", scores.entropy)):
            self.tensors[name] = values[..., :-1] if is_padded and values is not None else values

    def validate(self, values: dict[str, ArrayLike]) -> ErrorFlags:
        """Check `tensors` or their host arrays. In the "nll" and "mean_nll" forms, unscored NLLs must be 0."""
        error_flags = self._input_flags
        for name in ("mask", "attention_mask"):
            if name in values:
                error_flags += checks.check_mask(name, values[name])
        if values.get("ids") is not None:
            error_flags += checks.check_ids(values["ids"], values["scored"], self.num_classes, "the vocabulary")
        if "mass" in values:
            target = values.get("soft_target")
            error_flags += checks.check_distributions(values["mass"], values["scored"], self._target_dtype, target)
        if "tokens" in values:
            error_flags += checks.check_token_count(values["tokens"])
        if self.form in ("nll", "mean_nll"):
            error_flags += checks.check_nll(self.form, values[self.form])
        return error_flags

    def to_token_losses(self) -> TokenLosses:
        """Validate without waiting for the device, and return the NLLs. Requires `on_device=True`."""
        tensors = self.tensors
        if self.form != "mean_nll":
            nll = tensors["nll"].clamp(min=0) if self.form == "nll" else tensors["nll"]
            return TokenLosses(nll, tensors["scored"], tensors["ids"], self.validate(tensors))
        mean = checks.to_float64(tensors["mean_nll"])
        # The addition moves a CPU scalar to the device of `mean` without a blocking copy.
        count = checks.to_float64(tensors["tokens"]) + torch.zeros_like(mean)
        mean = torch.where(count > 0, mean, 0.0)  # the mean of 0 tokens is NaN, and must add nothing
        return TokenLosses(mean.clamp(min=0) * count, count, error_flags=self.validate({**tensors, "mean_nll": mean}))

    def to_host_losses(self) -> HostLosses:
        """Validate the host copies of `tensors`, and return them as arrays."""
        arrays = {name: transfer.to_numpy(tensor) for name, tensor in self.tensors.items() if tensor is not None}
        if "attention_mask" in arrays:
            is_unpadded = checks.get_non_padding_mask(arrays["attention_mask"] != 0, self.shift)
            arrays["scored"] = arrays["scored"] & is_unpadded
        nll, scored = arrays["nll"], arrays["scored"]
        self.validate({**arrays, "nll": np.where(scored, nll, 0)} if self.form == "nll" else arrays)
        return HostLosses(nll, scored, arrays.get("ids"), arrays.get("correct"), arrays.get("entropy"))

    def to_host_sums(self) -> tuple[float, int]:
        """Validate the host copies of the "mean_nll" form, and return the NLL sum and the token count."""
        count = np.float64(self.tensors["tokens"].item())
        mean = np.float64(self.tensors["mean_nll"].item() if count > 0 else 0)
        self.validate({"mean_nll": mean, "tokens": count})
        return float(mean * count), int(count)


def sum_logit_losses(
    preds: object, target: object, mask: object, attention_mask: object, ignore_index: int | None, shift: bool
) -> Tensor | None:
    """Return the totals of `scoring.sum_token_nll`, or None if `score_batch` must take the inputs."""
    if not isinstance(preds, Tensor) or not isinstance(target, Tensor) or target.dtype != torch.int64:
        return None
    selectors: list[Any] = [target, mask, attention_mask]
    for value in selectors:
        if value is not None and (type(value) is not Tensor or value.shape != preds.shape[:-1]):
            return None
    totals = scoring.sum_token_nll(preds, checks.TokenSelection._make((*selectors, ignore_index, shift)))
    if totals is not None and preds.is_cpu:
        checks.check_not_probabilities(preds)
    return totals


def score_batch(form: InputForm | None, ignore_index: int | None, shift: bool, **arguments: object) -> TokenLosses:
    """Score a batch on its device. If `form` is None, it is detected from the arguments of `update`."""
    return DeferredLosses(arguments, ignore_index, shift, form=form, on_device=True).to_token_losses()
