"""Detects fused losses, whose operations torch cannot trace: Liger, flash-attention, Cut Cross-Entropy and TRL's head.

A model's output that holds per-token log-probabilities is used directly. Otherwise a module's arguments give a
hypothesis about the loss that it computes. At the first call, and every `VERIFICATION_INTERVAL` steps, each variant of
the hypothesis is scored, and the host selects the variant that matches the returned loss. The steps in between reuse
that result, and verify it again if they recompute the logits.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from ppl_metrics.scoring import LinearHead, RowScores, linear
from ppl_metrics.tracing.graph import IDS, LOSS, Operation, detach_copy, find_instances, get_op_traits
from ppl_metrics.tracing.loss_calls import LossArguments, LossCall, LossCallRecorder
from ppl_metrics.tracing.tracer import Tracer
from ppl_metrics.utilities import checks
from ppl_metrics.utilities.exceptions import UnsupportedStepError

VERIFICATION_INTERVAL = 100  # steps
_RETURNED_MEAN_TOLERANCE = 5e-6  # nats
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-4, 2e-3  # relative to the loss; the rounding error of the logits decides in between
_PREDICTION_FIELDS = {"accuracy": "is_top1", "entropy": "entropy"}  # in the output of TRL's fused head

Reduction = Literal["mean", "sum", "none"]
RecordCall = Callable[[Tensor, Tensor], None]
"""Records the call, given the module's loss and the NLL term of that loss."""


class Hypothesis(NamedTuple):
    """The assumption that a module computes the loss of `arguments`, with or without shifting the targets."""

    arguments: LossArguments
    shifts: tuple[bool, ...]  # the variants, most likely first
    label_smoothing: float
    z_loss_scale: float
    divisor: float | Tensor = 1  # applied to a sum reduction

    @property
    def ignore_index(self) -> int:
        assert self.arguments.ignore_index is not None
        return self.arguments.ignore_index


def infer_from_loss_module(module: nn.Module, values: tuple[object, ...], tracer: Tracer) -> Hypothesis | None:
    """Infer the loss from the arguments: logits and targets, or a weight, hidden states, targets and optional bias."""
    is_torch_module = type(module).__module__.startswith("torch.")
    if is_torch_module or isinstance(module, Metric) or next(module.parameters(), None) is not None:
        return None
    tensors = find_instances(Tensor, values)
    targets = [tensor for tensor in tensors if tracer.get_kind(tensor) == IDS]
    if len(targets) != 1:
        return None
    target = targets[0]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    sources = [tensor for tensor in floats if tensor.ndim > 1 and tensor.shape[:-1] == target.shape]
    if not sources:
        return None

    source = min(sources, key=lambda tensor: isinstance(tensor, nn.Parameter))  # a weight may match too
    weight = next((other for other in floats if other is not source and other.shape[1:] == source.shape[-1:]), None)
    bias = next((other for other in floats if weight is not None and other.shape == weight.shape[:1]), None)
    get_setting = functools.partial(_get_setting, module)
    head = LinearHead(weight, bias, scale=get_setting("logit_scale", 1.0), softcap=get_setting("softcap", 0.0))
    has_raw_logits = weight is None and head.scale == 1 and not head.softcap
    class_weights = find_instances(Tensor, [getattr(module, name, None) for name in ("weight", "ce_weight")])
    arguments = LossArguments(
        function=type(module).__name__,
        logits=source,
        target=target,
        ignore_index=get_setting("ignore_index", -100),
        class_weights=class_weights[0] if class_weights else None,
        head=None if has_raw_logits else head,
    )
    shifts = (False, True) if target.ndim > 1 else (False,)
    return Hypothesis(arguments, shifts, get_setting("label_smoothing", 0.0), get_setting("lse_square_scale", 0.0))


def is_model_with_labels(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("labels"), Tensor) and hasattr(module, "get_output_embeddings")


def get_model_targets(kwargs: dict[str, Any]) -> tuple[Tensor, bool]:
    """Return the targets of a Hugging Face model call, and whether the caller has shifted them."""
    is_shifted = kwargs.get("shift_labels") is not None
    return kwargs["shift_labels" if is_shifted else "labels"], is_shifted


def score_model_output(
    model: Any, kwargs: dict[str, Any], output: object, log_probs: Tensor, recorder: LossCallRecorder
) -> LossCall | None:
    """Build a loss call from the per-token fields of TRL's fused head. Return None if `output` lacks a needed one."""
    target, is_shifted = get_model_targets(kwargs)
    if not is_shifted:
        target = _drop_first_column(target, recorder.tracer)
    names = ["log_probs", "label_mask", *(_PREDICTION_FIELDS[name] for name in recorder.logit_metrics)]
    fields: dict[str, Any] = {name: getattr(output, name, None) for name in names}
    if log_probs.element_size() < 4 or any(getattr(field, "shape", None) != target.shape for field in fields.values()):
        return None

    correct, entropy = (
        fields[name].detach().to(log_probs.dtype, copy=True) if name in fields else None
        for name in _PREDICTION_FIELDS.values()
    )
    scores = RowScores(-log_probs.detach(), correct, entropy)
    layer = model.get_output_embeddings()
    num_classes = _get_setting(layer, "out_features", len(layer.weight))  # ZeRO-3 leaves `weight` empty
    logits = log_probs.unsqueeze(-1).expand(*target.shape, num_classes)  # only its shape and `requires_grad` are read
    arguments = LossArguments(_format_name(model), logits, target, head=LinearHead(None), scored=fields["label_mask"])
    return recorder.score(arguments, scorer=lambda ids, scored: scores)


def infer_from_model(model: Any, kwargs: dict[str, Any], hidden: Tensor) -> Hypothesis | None:
    """Infer the loss of a Hugging Face model that computed no logits. `hidden` is the last output of a submodule.

    Architectures name and apply a logit scale in different ways, so none is assumed, and one fails the verification.
    """
    layer = model.get_output_embeddings()
    target, is_shifted = get_model_targets(kwargs)
    if layer is None or hidden.shape != (*target.shape, layer.weight.shape[-1]):
        return None

    softcap = _get_setting(_get_text_config(model), "final_logit_softcapping", 0.0)  # Liger's kernel receives it
    head = LinearHead(layer.weight, getattr(layer, "bias", None), softcap=softcap)
    get_setting = functools.partial(_get_setting, SimpleNamespace(**kwargs))
    item_count = kwargs.get("num_items_in_batch")
    ignore_index = get_setting("ignore_index", -100)
    return Hypothesis(
        LossArguments(_format_name(model), hidden.detach(), target, ignore_index, head=head, input_tensor=hidden),
        shifts=(False,) if is_shifted else (True, False),
        label_smoothing=get_setting("label_smoothing", 0.0),
        z_loss_scale=get_setting("lse_square_scale", 0.0),
        divisor=1 if item_count is None else item_count,
    )


def infer_from_log_probs(hypothesis: Hypothesis, log_probs: Tensor, tracer: Tracer) -> Hypothesis:
    """Adapt `hypothesis` to a model that returns target log-probabilities, with one column fewer if it shifts."""
    arguments = hypothesis.arguments
    if log_probs.shape != arguments.target.shape:
        next_ids = _drop_first_column(arguments.target, tracer)
        arguments = arguments._replace(logits=arguments.logits[:, :-1], target=next_ids)
    return hypothesis._replace(arguments=arguments, shifts=(False,))


def extract_loss(output: object) -> Tensor | None:
    loss: Any = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple) and loss:
        loss = loss[0]
    is_loss = isinstance(loss, Tensor) and loss.is_floating_point() and loss.ndim < 3
    return loss if is_loss else None


def subtract_router_loss(model: nn.Module, output: object, loss: Tensor) -> Tensor:
    """Remove the router loss that a mixture-of-experts model adds to the NLL."""
    router_loss = getattr(output, "aux_loss", None)
    if not isinstance(router_loss, Tensor):
        return loss.detach()
    coefficient: float = _get_setting(_get_text_config(model), "router_aux_loss_coef", 0.0)
    return loss.detach() - coefficient * router_loss.detach()


def _format_name(model: nn.Module) -> str:
    return f"the fused loss of {type(model).__name__}"


def _drop_first_column(target: Tensor, tracer: Tracer) -> Tensor:
    return tracer.run_traced(Tensor.__getitem__, target, (..., slice(1, None)))


def _trace_as_negated_sum(loss: Tensor, log_probs: Tensor, tracer: Tracer) -> None:
    """Link a model's `loss` to its `log_probs`, which were not traced yet when the model reduced them."""
    if tracer.get_kind(log_probs) == LOSS:
        total = tracer.run_traced(Tensor.sum, log_probs)
        tracer.record(Operation(Tensor.neg, get_op_traits(Tensor.neg), (total,), {}, [total], [LOSS], [loss]))


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    if tensor.is_cuda or tensor.is_cpu:  # this runs in every step, and `device.type` is slow
        device_type = "cuda" if tensor.is_cuda else "cpu"
    elif not torch.amp.is_autocast_available(device_type := tensor.device.type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _get_text_config(model: Any) -> object:
    config = getattr(model, "config", None)
    return None if config is None else config.get_text_config()


def _get_setting(owner: object, name: str, default: Any) -> Any:
    """Return a numeric attribute, or `default` if it is missing or None. Liger and flash-attention use equal names."""
    value = getattr(owner, name, None)
    return value if isinstance(value, int | float) else default


class _VerificationResult(NamedTuple):
    """The variant of a hypothesis that matched a module's loss."""

    is_shifted: bool
    reduction: Reduction
    is_plain_nll: bool  # the returned value is the unmodified NLL


@dataclass(eq=False)
class PendingVerification:
    """The data with which the host checks that a module's returned `value` is the loss of one call."""

    key: Hashable  # of the `_VerificationResult`
    is_shifted: bool
    may_be_plain_nll: bool
    rounding_error: Tensor  # a bound on what the rounding of the logits adds to the sum of the token losses
    divisor: float | Tensor
    # The expected values, including label smoothing and z-loss, without a reduction and with a mean reduction:
    unreduced: Tensor
    mean: Tensor
    value: Tensor


class FusedLossDetector:
    """Captures loss modules, and Hugging Face models that return a loss but no logits. It persists across steps."""

    def __init__(self) -> None:
        self._results: dict[Hashable, _VerificationResult | None] = {}  # None if not a fused loss
        self._step_count = 0
        self._is_verification_step = True
        self._needs_token_losses = True
        self._expects_hidden_states = False
        self._hidden_states: Tensor | None = None
        self._autocast_dtype: torch.dtype | None = None  # in effect when `_hidden_states` was computed

    def begin_step(self, needs_token_losses: bool) -> None:
        """Start a step. Unless `needs_token_losses`, a kernel's mean may replace them, which saves a matmul."""
        self._is_verification_step = self._step_count % VERIFICATION_INTERVAL == 0
        self._needs_token_losses = needs_token_losses
        self._step_count += 1

    def end_step(self) -> None:
        self._expects_hidden_states = False
        self._hidden_states = None

    # During the step

    def enter(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any], recorder: LossCallRecorder
    ) -> Callable[[object], None] | None:
        """Inspect a module that receives ids, and return a callback for its output if it may be a fused loss."""
        if is_model_with_labels(module, kwargs):
            self._expects_hidden_states = True
            return functools.partial(self._leave_model, module, kwargs, recorder, len(recorder.calls.to_list()))
        hypothesis = infer_from_loss_module(module, (*args, *kwargs.values()), recorder.tracer)
        if hypothesis is None:
            return None
        last_call = recorder.calls.last
        record_call = self._score_hypothesis(module, hypothesis, recorder)  # before a kernel overwrites the logits

        def on_return(output: object) -> None:
            if recorder.calls.last is not last_call:  # the module made a traceable loss call
                self._results[_make_key(module, hypothesis)] = None
            elif (loss := extract_loss(output)) is not None:
                record_call(loss, loss.detach())

        return on_return

    def record_module_output(self, outputs: list[Tensor]) -> None:
        if self._expects_hidden_states and outputs and outputs[0].ndim == 3:
            self._hidden_states = outputs[0]
            self._autocast_dtype = _get_autocast_dtype(outputs[0])

    def _leave_model(
        self, model: Any, kwargs: dict[str, Any], recorder: LossCallRecorder, first_call_index: int, output: object
    ) -> None:
        hidden = self._hidden_states
        self.end_step()
        # TRL's fused head gathers each target's logit from a tile. The analysis discards those manual calls.
        calls = recorder.calls.to_list()[first_call_index:]
        if not all(call.is_manual and call.is_from_log_probs for call in calls):
            return
        # TRL's trainers compute their loss from `log_probs`, so that tensor is the result of the call.
        loss, log_probs = extract_loss(output), getattr(output, "log_probs", None)
        if not isinstance(log_probs, Tensor):
            if loss is not None and (record_call := self._score_model(model, kwargs, hidden, None, recorder)):
                record_call(loss, subtract_router_loss(model, output, loss))
            return
        if call := score_model_output(model, kwargs, output, log_probs, recorder):
            recorder.add(call, log_probs)
        elif record_call := self._score_model(model, kwargs, hidden, log_probs, recorder):
            record_call(log_probs, -log_probs.detach())
        if loss is not None and not loss.ndim:
            _trace_as_negated_sum(loss, log_probs, recorder.tracer)

    def _score_model(
        self,
        model: Any,
        kwargs: dict[str, Any],
        hidden: Tensor | None,
        log_probs: Tensor | None,
        recorder: LossCallRecorder,
    ) -> RecordCall | None:
        if hidden is None or (hypothesis := infer_from_model(model, kwargs, hidden)) is None:
            return None
        if log_probs is not None:
            hypothesis = infer_from_log_probs(hypothesis, log_probs, recorder.tracer)
        # accelerate applies autocast inside `model.forward`, so it has ended before this hook runs.
        with torch.autocast(hidden.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None):
            return self._score_hypothesis(model, hypothesis, recorder)

    def _score_hypothesis(self, module: nn.Module, hypothesis: Hypothesis, recorder: LossCallRecorder) -> RecordCall:
        # Ranks may take different branches below, so the collectives come first.
        hypothesis = hypothesis._replace(arguments=_gather_shards(hypothesis.arguments))
        key = _make_key(module, hypothesis)
        if self._is_verification_step or key not in self._results:
            return _score_all_variants(key, hypothesis, recorder)
        result = self._results[key]
        if result is None:
            return lambda loss, value: None

        head = hypothesis.arguments.head
        needs_matmul = head is not None and head.weight is not None
        if needs_matmul and (self._needs_token_losses or not result.is_plain_nll):
            # An unknown scale or softcap may have had no measurable effect while the logits were small.
            return _score_all_variants(key, hypothesis._replace(shifts=(result.is_shifted,)), recorder)
        arguments = _shift_targets(hypothesis.arguments, result.is_shifted, recorder)
        if needs_matmul:
            return functools.partial(_record_returned_value, arguments, result.reduction, hypothesis.divisor, recorder)
        call = recorder.score(arguments)
        return lambda loss, value: recorder.add(call, loss)

    # On the host

    def verify_calls(self, calls: list[LossCall]) -> list[LossCall]:
        """Return `calls` without those that fail verification."""
        candidates = defaultdict(list)
        for call in calls:
            if call.verification is not None:
                candidates[call.result].append(call)
        verified = set(map(self._select_variant, candidates.values()))
        return [call for call in calls if call.verification is None or call in verified]

    def _select_variant(self, candidates: list[LossCall]) -> LossCall | None:
        most_likely = candidates[0]
        key = most_likely.verification.key
        if not most_likely.scored.any():  # a batch with no targets verifies nothing and adds nothing
            return most_likely
        if not most_likely.verification.value.isfinite().all():
            return most_likely if self._results.get(key) else None

        match = _find_best_match(candidates)
        if match is None:
            if self._results.pop(key, None) is None:
                self._results[key] = None
                return None
            raise UnsupportedStepError(
                f"Expected {most_likely.function} to return the loss of its inputs, as in earlier steps, but its value "
                "no longer matches. Return `mean_nll` and `tokens` from the step."
            )

        call, reduction = match
        verification = call.verification
        if call.nll[call.scored].diff().any():  # a zero head or a single token matches any hypothesis
            returned = _to_token_losses(verification.value, reduction, verification.divisor, call.scored)
            error = (returned.sum(dtype=torch.float32) - call.nll.sum()).abs() / call.scored.sum()
            is_plain_nll = verification.may_be_plain_nll and bool(error <= _RETURNED_MEAN_TOLERANCE)
            self._results[key] = _VerificationResult(verification.is_shifted, reduction, is_plain_nll)
        return call


def _make_key(module: nn.Module, hypothesis: Hypothesis) -> tuple[object, ...]:
    arguments = hypothesis.arguments
    transform = None if arguments.head is None else (arguments.head.scale, arguments.head.softcap)
    return type(module), arguments.ignore_index, hypothesis.label_smoothing, hypothesis.z_loss_scale, transform


def _gather_shards(arguments: LossArguments) -> LossArguments:
    """Replace the DTensor inputs of a linear head, as under FSDP2 and tensor parallelism, with full tensors."""
    if arguments.head is None or arguments.head.weight is None:
        return arguments
    return arguments._replace(logits=checks.as_tensor("hidden", arguments.logits), head=arguments.head.gather_shards())


def _shift_targets(arguments: LossArguments, is_shifted: bool, recorder: LossCallRecorder) -> LossArguments:
    if not is_shifted:
        return arguments
    next_ids = _drop_first_column(arguments.target, recorder.tracer)
    target = recorder.tracer.run_traced(F.pad, next_ids, (0, 1), "constant", arguments.ignore_index)
    return arguments._replace(target=target)


def _score_all_variants(key: Hashable, hypothesis: Hypothesis, recorder: LossCallRecorder) -> RecordCall:
    variants = [_shift_targets(hypothesis.arguments, is_shifted, recorder) for is_shifted in hypothesis.shifts]
    scores, logit_sums = _score_in_one_pass(variants, hypothesis, recorder)
    calls = [
        recorder.score(arguments, scorer=lambda ids, scored, row_scores=row_scores: row_scores)  # type: ignore[misc]
        for arguments, row_scores in zip(variants, scores, strict=True)
    ]
    has_no_modifiers = not (hypothesis.label_smoothing or hypothesis.z_loss_scale) and variants[0].class_weights is None
    epsilon = torch.finfo(linear.get_logits_dtype(variants[0].logits, variants[0].head or LinearHead(None))).eps

    def record_call(loss: Tensor, value: Tensor) -> None:
        for is_shifted, call, row_scores in zip(hypothesis.shifts, calls, scores, strict=True):
            unreduced, mean = _compute_expected_loss(call, row_scores, logit_sums, hypothesis)
            target_logits = sum(row_scores.normalizer, -row_scores.nll).where(call.scored, 0.0)
            call.verification = PendingVerification(
                key=key,
                is_shifted=is_shifted,
                may_be_plain_nll=has_no_modifiers and value.element_size() >= 4,
                rounding_error=epsilon * target_logits.abs().sum(),
                divisor=hypothesis.divisor,
                unreduced=unreduced,
                mean=mean,
                value=detach_copy(value),
            )
            recorder.tracer.register_record(call.verification)
            recorder.add(call, loss)
        for call in calls:
            call.result = calls[-1].result  # the node that the loss is now tagged with

    return record_call


def _score_in_one_pass(
    variants: list[LossArguments], hypothesis: Hypothesis, recorder: LossCallRecorder
) -> tuple[list[RowScores], Tensor]:
    """Return each variant's scores, and each row's class-weighted sum of logits, which label smoothing needs."""
    hidden = checks.as_tensor("logits", variants[0].logits)
    head = variants[0].head or LinearHead(None)
    dtype = linear.get_logits_dtype(hidden, head)
    targets = [checks.as_tensor("target", variant.target).to(hidden.device, torch.int64) for variant in variants]
    scored = [target != hypothesis.ignore_index for target in targets]
    scorers = [linear.TileScorer(*pair, recorder.logit_metrics, dtype) for pair in zip(targets, scored, strict=True)]

    class_weights = _get_class_weights(hypothesis, hidden.device)
    logit_sums = hidden.new_zeros(targets[0].shape, dtype=torch.float32)
    for tile in linear.iterate_tiles(hidden, head, torch.stack(scored).any(0), dtype):
        for scorer in scorers:
            scorer.add(tile)
        if hypothesis.label_smoothing:
            weights = class_weights[tile.first_column :][: tile.logits.shape[1]]
            logit_sums.view(-1)[tile.rows] += (tile.logits * weights).sum(-1, dtype=torch.float32)
    return [scorer.get_scores() for scorer in scorers], logit_sums


def _get_class_weights(hypothesis: Hypothesis, device: torch.device) -> Tensor:
    weights = hypothesis.arguments.class_weights
    if weights is None:
        return torch.ones(hypothesis.arguments.num_classes, dtype=torch.float32, device=device)
    return weights.detach().to(device, torch.float32)


def _compute_expected_loss(
    call: LossCall, scores: RowScores, logit_sums: Tensor, hypothesis: Hypothesis
) -> tuple[Tensor, Tensor]:
    """Return the module's expected output without a reduction and with a mean reduction."""
    logit_offset, log_sum = scores.normalizer
    scored = call.ids != hypothesis.ignore_index
    class_weights = _get_class_weights(hypothesis, call.nll.device)
    token_weights = class_weights[call.ids.clamp(0, call.num_classes - 1)] * scored
    log_normalizer = logit_offset + log_sum

    loss = token_weights * scores.nll
    if smoothing := hypothesis.label_smoothing:
        uniform_loss = (class_weights.sum() * log_normalizer - logit_sums) / call.num_classes
        loss = (1 - smoothing) * loss + smoothing * uniform_loss.where(scored, 0.0)
    z_loss = hypothesis.z_loss_scale * log_normalizer.where(scored, 0.0).square()
    return loss + z_loss, loss.sum() / token_weights.sum() + z_loss.sum() / scored.sum()


def _get_tolerance(call: LossCall) -> float:
    """Return the largest relative difference between the expected and the returned loss that is a rounding error."""
    verification = call.verification
    loss_sum = max(float(verification.unreduced.abs().sum()), sys.float_info.min)
    rounding_tolerance = min(float(verification.rounding_error) / loss_sum, _MAX_TOLERANCE)
    near_zero_tolerance = _RETURNED_MEAN_TOLERANCE * int(call.scored.sum()) / loss_sum
    return max(_MIN_TOLERANCE, rounding_tolerance, near_zero_tolerance, 2 * torch.finfo(verification.value.dtype).eps)


def _find_best_match(candidates: list[LossCall]) -> tuple[LossCall, Reduction] | None:
    value = candidates[0].verification.value.flatten()
    relative_errors = {}
    for call in candidates:
        verification = call.verification
        tolerance = _get_tolerance(call)
        expected: dict[Reduction, Tensor] = {
            "mean": verification.mean,
            "sum": verification.unreduced.sum() / verification.divisor,
            "none": verification.unreduced,
        }
        for reduction, values in expected.items():
            if values.numel() != value.numel():
                continue
            error = float((values.flatten() - value).abs().sum()) / max(float(values.abs().sum()), sys.float_info.min)
            if error <= tolerance:
                relative_errors[call, reduction] = error

    if value.element_size() < 4:  # a 16-bit value is too imprecise to rank by, so the most likely variant is used
        return next(iter(relative_errors), None)
    return min(relative_errors, key=relative_errors.__getitem__, default=None)


def _to_token_losses(value: Tensor, reduction: Reduction, divisor: float | Tensor, scored: Tensor) -> Tensor:
    """Convert the module's returned `value` to token losses. After a reduction, each token gets the mean."""
    if reduction == "sum":
        value = value * divisor / scored.sum()
    return torch.where(scored, value.reshape(scored.shape if reduction == "none" else ()), 0.0)


def _record_returned_value(
    arguments: LossArguments,
    reduction: Reduction,
    divisor: float | Tensor,
    recorder: LossCallRecorder,
    loss: Tensor,
    value: Tensor,
) -> None:
    def get_row_scores(ids: Tensor, scored: Tensor) -> RowScores:
        return RowScores(_to_token_losses(checks.as_tensor("loss", value), reduction, divisor, scored))

    call = recorder.score(arguments, scorer=get_row_scores)
    call.has_mean_only = reduction != "none"
    recorder.add(call, loss)
