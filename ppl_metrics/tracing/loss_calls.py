"""Records loss calls. Each is scored immediately, because the step may modify its logits and targets in place."""

import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ppl_metrics import scoring
from ppl_metrics.scoring import LinearHead, RowScores, sharded
from ppl_metrics.tracing.graph import DATA, FROZEN, LOSS, LinkedList, Node, detach_copy
from ppl_metrics.tracing.tracer import Tracer
from ppl_metrics.utilities import checks, torch_internals
from ppl_metrics.utilities.exceptions import UnsupportedStepError

COMPILED_CALL_SITE = "compiled code"  # substitutes for a file and line

Scorer = Callable[[Tensor, Tensor], RowScores]
"""Maps `(ids, scored)` to the scores, for a loss that is not computed directly from logits."""

_LIBRARY_DIRECTORIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_METRICS_FILE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "metrics.py")
_logger = logging.getLogger(__name__)


class LossArguments(NamedTuple):
    """The arguments of a loss call, in a form that is common to all loss functions."""

    function: str
    logits: Tensor  # [..., num_classes], or hidden states [..., hidden_size] if `head` is set
    target: Tensor  # [...]
    ignore_index: int | None = None
    class_weights: Tensor | None = None
    head: LinearHead | None = None
    scored: Tensor | None = None  # [...], an explicit mask in addition to `ignore_index`
    input_tensor: Tensor | None = None  # the tensor that the step passed, if `logits` is its view or its source

    @property
    def num_classes(self) -> int:
        if self.head is None or self.head.weight is None:
            return self.logits.shape[-1]
        return len(self.head.weight)


@dataclass(eq=False)
class LossCall:
    """One loss call: the unweighted NLL of each target, and the metadata that identifies the model.

    A target is *scored* if the call does not ignore it. The analysis *counts* it if it also has a nonzero weight in the
    step's loss and is not padding. Only counted targets enter the metrics, and the manual calls those scored.
    """

    function: str
    call_site: str  # file and line
    modules: tuple[nn.Module, ...]  # the module call stack, outermost first
    num_classes: int
    target: Node
    has_gradient: bool  # the logits require a gradient
    is_frozen: bool  # the logits come from a frozen module or from the batch
    # These tensors have the shape of the targets.
    ids: Tensor
    scored: Tensor
    nll: Tensor
    correct: Tensor | None
    entropy: Tensor | None
    target_values: Tensor | None = None  # the input at each target, if expected to be a log-probability
    is_constant_row: Tensor | None = None  # rows of identical logits, which a mask may have produced
    has_probabilities: Tensor | bool = False  # a scalar: the input holds probabilities instead of logits

    is_manual: bool = False
    is_metric_update: bool = False  # one of this package's metric classes made the call
    is_from_log_probs: bool = False  # the logits that produced the log-probabilities are unknown
    has_mean_only: bool = False  # `nll` holds the call's mean at every token, because token losses are unknown
    verification: Any = None  # the `PendingVerification` of a fused loss
    result_values: Tensor | None = None  # only in compiled code

    @property
    def is_reduced(self) -> bool:
        """Whether the call itself applied a mean or sum reduction."""
        return not self.replay_shape

    def track_result(self, tracer: Tracer, result: Tensor, shape: torch.Size | None = None) -> None:
        """Start tracing the call's `result`. A replay starts from losses of `shape`, by default the result's."""
        self.result = tracer.attach_node(result, LOSS)
        self.replay_shape = self.result.shape if shape is None else shape
        tracer.register_record(self)
        if is_compiling():
            self.result_values = detach_copy(result)
        else:
            tracer.max_mask_numel = max(tracer.max_mask_numel, 4 * self.target.shape.numel())


@dataclass(eq=False)
class LogNormalizer:
    """The result of a `logsumexp`, which converts a logit to a log-probability when subtracted."""

    values: Tensor


class LossCallRecorder:
    """Stores the loss calls of one step, and the context that applies to the next call."""

    def __init__(self, tracer: Tracer, logit_metrics: tuple[str, ...], scores_calls: bool, is_first_step: bool) -> None:
        self.tracer = tracer
        self.logit_metrics = logit_metrics
        self.should_score_calls = scores_calls  # False if the metrics come from the step's outputs
        self.is_first_step = is_first_step  # no earlier step was accepted

        self.calls: LinkedList[LossCall] = LinkedList()
        self.normalizers: LinkedList[LogNormalizer] = LinkedList()
        self.backward_roots: LinkedList[Node | None] = LinkedList()  # the losses on which the step called `backward`
        self.compiled_embeddings: LinkedList[tuple[int, bool]] = LinkedList()  # (num_embeddings, requires_grad)
        self.error_message = ""  # the message for an exception in tracing, which never propagates to the step

        self.modules: tuple[nn.Module, ...] = ()  # the module call stack, outermost first
        self.in_frozen_module = False
        self.has_masked_activations = False
        self.has_softmax = False
        self.has_compiled_code = False

    def call_suppressing_errors(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with torch function modes disabled. An exception sets `error_message` and gives None."""
        try:
            with torch_internals.disable_torch_function():
                return function(*args)
        except Exception as error:
            _logger.debug("Tracing the step failed.", exc_info=True)
            self.error_message = (
                f"Tracing the step raised {error!r}. Return `logits`, `target` and a `mask` from the step."
            )
            return None

    def add(self, call: LossCall, result: Tensor, shape: torch.Size | None = None) -> None:
        call.track_result(self.tracer, result, shape)
        self.calls.add(call)

    def score(self, arguments: LossArguments, scorer: Scorer | None = None) -> LossCall:
        is_eager = not is_compiling()
        if is_eager and torch_internals.is_in_func_transform():
            raise UnsupportedStepError(f"The step calls {arguments.function} inside a `torch.func` transform.")
        logits = arguments.logits.detach()
        target = checks.as_tensor("target", arguments.target)
        ids = target.to(logits.device, torch.int64, copy=True, memory_format=torch.contiguous_format)
        scored = ids >= 0 if arguments.ignore_index is None else ids != arguments.ignore_index
        if arguments.scored is not None:
            scored = scored & arguments.scored
        if arguments.class_weights is not None:
            scored = scored & (arguments.class_weights != 0)[ids * scored]
        scores = self._score_rows(logits, arguments.head, ids, scored) if scorer is None else scorer(ids, scored)

        input_tensor = arguments.logits if arguments.input_tensor is None else arguments.input_tensor
        call = LossCall(
            function=arguments.function,
            call_site=_get_call_site() if is_eager else COMPILED_CALL_SITE,
            modules=self.modules if is_eager else (),
            num_classes=arguments.num_classes,
            target=self.tracer.get_or_create_node(arguments.target),
            has_gradient=_has_gradient(input_tensor, arguments.head),
            is_frozen=self.in_frozen_module or self.tracer.get_kind(input_tensor) in (FROZEN, DATA),
            ids=ids,
            scored=scored,
            nll=scores.nll,
            correct=scores.correct,
            entropy=scores.entropy,
        )
        if self.has_masked_activations and arguments.head is None and not checks.is_dtensor(logits):
            call.is_constant_row = (logits[..., :8] == logits[..., -1:]).all(-1)
        # Compiled code must not read `is_first_step`, because its change would cause a recompilation.
        if arguments.head is None and (self.is_first_step if is_eager else self.has_softmax):
            call.has_probabilities = checks.looks_like_probabilities(logits)
        return call

    def check_probabilities(self, calls: list[LossCall]) -> None:
        """Reject `calls` on the host if they received probabilities instead of logits."""
        if self.is_first_step and all(call.has_probabilities for call in calls):
            raise UnsupportedStepError(
                f"Expected logits as the input of {calls[0].function} at {calls[0].call_site}, but found "
                "probabilities: its rows are non-negative and sum to 1. The loss applies a second softmax to them, so "
                "it is not the model's negative log-likelihood. Pass the logits, without the softmax."
            )

    def _score_rows(self, logits: Tensor, head: LinearHead | None, ids: Tensor, scored: Tensor) -> RowScores:
        # Compiled code always scores, because a change in `should_score_calls` would cause a recompilation.
        if not is_compiling() and not self.should_score_calls:
            return RowScores(nll=scored)  # a placeholder that is never read
        if head is not None:
            return scoring.score_linear_head(checks.as_tensor("hidden", logits), head, ids, scored, self.logit_metrics)
        if checks.is_dtensor(logits):
            return sharded.score_rows(logits, ids, scored, self.logit_metrics)
        return scoring.score_traced_rows(logits, ids, scored, self.logit_metrics)


def _has_gradient(logits: Tensor, head: LinearHead | None) -> bool:
    """Also true inside an autograd.Function, such as a reentrant checkpoint, which attaches the gradient later."""
    if logits.requires_grad:
        return True
    if head is not None and head.weight is not None and head.weight.requires_grad and torch.is_grad_enabled():
        return True
    return not is_compiling() and torch_internals.is_in_autograd_function()


def _parse_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    *args: object,
    **kwargs: object,
) -> LossArguments:
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    return LossArguments("F.cross_entropy", logits, target, ignore_index, class_weights=weight, input_tensor=input)


def _parse_nll_loss(*args: Any, **kwargs: Any) -> LossArguments:
    return LossArguments("F.nll_loss", *_parse_cross_entropy(*args, **kwargs)[1:])


def _parse_linear_cross_entropy(input: Tensor, linear_weight: Tensor, target: Tensor, **kwargs: Any) -> LossArguments:
    ignore_index = kwargs.get("ignore_index")
    return LossArguments(
        function="F.linear_cross_entropy",
        logits=input,
        target=target,
        ignore_index=-100 if ignore_index is None else ignore_index,
        class_weights=kwargs.get("weight"),
        head=LinearHead(linear_weight, kwargs.get("linear_bias")),
    )


LOSS_ARGUMENT_PARSERS: dict[Callable[..., Any], Callable[..., LossArguments]] = {
    F.cross_entropy: _parse_cross_entropy,
    F.nll_loss: _parse_nll_loss,
}
"""Maps each torch loss function to a parser with the same signature."""
if hasattr(F, "linear_cross_entropy"):
    LOSS_ARGUMENT_PARSERS[F.linear_cross_entropy] = _parse_linear_cross_entropy


def _get_call_site() -> str:
    """Return the file and line of the innermost frame outside torch and this package."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_in_metric() -> bool:
    """Return whether a method of one of this package's metric classes is on the call stack."""
    return torch_internals.is_called_from(_METRICS_FILE, is_compiling())


def gather_targets(scores: Tensor, ids: Tensor) -> Tensor:
    """Select each row's target entry: `scores` [..., num_classes] and `ids` [...] give [...]."""
    if not checks.is_dtensor(scores):
        return scores.detach().gather(-1, ids.unsqueeze(-1)).squeeze(-1)
    rows = sharded.score_rows(scores, ids, torch.ones_like(ids, dtype=torch.bool), logit_metrics=())
    logit_offset, log_sum = rows.normalizer
    return logit_offset + log_sum - rows.nll
