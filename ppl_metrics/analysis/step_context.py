"""The context manager behind `PerplexityMeter.watch`, which captures one step.

The stages, for `loss = (F.cross_entropy(logits, ids[:, 1:], reduction="none") * mask).sum()`:

During the step (tracing/)
    1. `StepContext.__enter__` installs a `LossTracingMode`, which intercepts each torch call.
    2. The `Tracer` records `ids[:, 1:]`, and later the `* mask` and the `sum`.
    3. The `LossCallRecorder` computes each token's NLL from the arguments of `F.cross_entropy`.
After the step
    4. `StepContext.send_to_host` starts the asynchronous copy of those records to the host.
On the host, in `StepAnalysis.build_token_batch`
    5. The `LossSelector` selects the call, and `LossGraph.compute_token_mask` finds the tokens that `mask` keeps.
    6. If needed, a `TokenLocator` finds each target's row and position, and any padding.

The result is a `TokenBatch`, which the meter passes to aggregation/.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from ppl_metrics.analysis.output_check import VerificationLevel
from ppl_metrics.analysis.provenance import ProvenanceResolver
from ppl_metrics.analysis.step_analysis import StepAnalysis, StepHistory
from ppl_metrics.analysis.step_outputs import OUTPUT_FORMS_HINT, ReturnedLosses, describe_outputs, parse_step_outputs
from ppl_metrics.analysis.token_selection import TokenSelector
from ppl_metrics.analysis.token_weights import RETURN_LOSSES_HINT
from ppl_metrics.data.batch import LoaderCollection, SubBatch
from ppl_metrics.data.labels import BatchLabels
from ppl_metrics.data.token_batch import PendingBatch
from ppl_metrics.tracing import module_tracker
from ppl_metrics.tracing.graph import CONSTANT, LOSS
from ppl_metrics.tracing.hooks import TracingHooks, get_unused_tag
from ppl_metrics.tracing.loss_calls import LossCall, LossCallRecorder
from ppl_metrics.tracing.mode import LossTracingMode, OverwriteDetector
from ppl_metrics.tracing.module_tracker import ModuleInfo, ModuleTracker, TeacherDetector
from ppl_metrics.tracing.tracer import Tracer
from ppl_metrics.utilities import torch_internals
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import NO_LOSS, UnsupportedStepError
from ppl_metrics.utilities.transfer import (
    CAPTURE_MESSAGE,
    HostCopy,
    TensorContainer,
    check_not_capturing,
    clone_host_tensors,
    wait_for_streams,
)

UNSET = object()

# Until the source of the metrics is resolved, distributed ranks wait for the analysis of these steps.
_WARMUP_STEPS = 16
_RESOLUTION_INTERVAL = 64  # steps
_MAX_DEFERRABLE_NUMEL = 1 << 18  # of the batch and the targets, to bound the host memory of the deferred steps


@dataclass
class Step:
    """The inputs and outputs of one step. Inside `watch`, an adapter sets `outputs`, and `batch` if fetched there."""

    batch: object
    loaders: LoaderCollection
    batch_idx: int | None = None
    loader_idx: int | None = None  # set if there are several sequential dataloaders
    global_step: int | None = None  # the trainer's step counter
    model: nn.Module | None = None  # needed only if the step calls the model's submodules directly
    is_traced_step: bool = True  # if False, only a returned mapping or the result of `extract` is used
    extract: Callable[[object], object] | None = None  # maps `outputs` to a mapping, or to None to skip the batch
    outputs: object = UNSET  # the step's return value
    is_skipped: bool = False


class CaptureState:
    """The state that all steps of one dataloader share."""

    def __init__(self, options: Options, can_defer: bool) -> None:
        torch_internals.configure_torch()
        self.options = options
        self.can_defer = can_defer  # False if an unsupported step must raise immediately
        self.history = StepHistory()
        self.scan_id = module_tracker.create_scan_id()


class StepContext:
    """Traces one step. Call `send_to_host` after the block; capture errors are deferred until that call."""

    def __init__(self, state: CaptureState, step: Step) -> None:
        self._options = state.options
        self._history = state.history
        self._scan_id = state.scan_id
        self._can_defer = state.can_defer
        self._step = step
        self._initial_batch_idx = step.batch_idx  # changes if the step fetches its batch itself
        self._recorder: LossCallRecorder | None = None
        self._mode: LossTracingMode | None = None
        self._module_tracker: ModuleTracker | None = None
        self._extracted: object = None
        self._error_message = ""

    def __enter__(self) -> Self:
        try:
            with torch_internals.disable_torch_function():
                self._split_batch()
                if self._step.is_traced_step and (self._history.needs_tracing or self._needs_positions):
                    self._prepare_tracing()
        except Exception as error:
            logging.getLogger(__name__).debug("Could not start tracing the step.", exc_info=True)
            self._error_message = f"Tracing failed to start ({error!r}). Pass `watch=False` and return token losses."
        if self._module_tracker is not None:
            self._module_tracker.hooks.install()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and self._step.extract is not None and not self._step.is_skipped:
                # The hooks are still installed, because the operations of `extract` on the targets must be traced.
                self._extracted = self._step.extract(self._step.outputs)
        except Exception as error:
            logging.getLogger(__name__).debug("`extract` raised an exception.", exc_info=True)
            self._error_message = f"The `extract` function raised an exception ({type(error).__name__}: {error})."
        finally:
            if self._module_tracker is not None and self._mode is not None:
                self._module_tracker.hooks.remove()
                self._teacher_detector.end_step()
                self._mode.manual_losses.release()
            if error_type is not None:
                self._release_tensors()

    def send_to_host(self) -> PendingBatch:
        try:
            check_not_capturing()
            if self._recorder is not None and self._recorder.error_message == CAPTURE_MESSAGE:
                raise UnsupportedStepError(CAPTURE_MESSAGE)  # the captured loss has no value yet, and may read as 0
            if self._error_message:
                raise UnsupportedStepError(self._error_message)
            if self._is_skipped():
                return PendingBatch(HostCopy([]), read=lambda: None)
            if self._step.batch_idx != self._initial_batch_idx:
                self._split_batch()
            return self._send_records()
        finally:
            self._release_tensors()

    def _split_batch(self) -> None:
        step = self._step
        self._sub_batches: list[SubBatch] = step.loaders.split(step.batch, step.batch_idx, step.loader_idx)
        first = self._sub_batches[0].sampler_info
        has_duplicates = first.duplicate_count > 0 or first.has_duplicated_samples
        self._needs_positions = bool(self._options.sequence_options) or len(self._sub_batches) > 1 or has_duplicates

    def _create_recorder(self) -> LossCallRecorder:
        return LossCallRecorder(
            Tracer(get_unused_tag(), self._sub_batches),
            logit_metrics=self._options.logit_metrics,
            scores_calls=not (
                self._history.uses_outputs and self._history.output_verification is VerificationLevel.COMPLETE
            ),
            is_first_step=not self._history.has_accepted_step,
        )

    def _prepare_tracing(self) -> None:
        history = self._history
        model = self._step.model
        module_info = ModuleInfo() if model is None else module_tracker.get_module_info(model, self._scan_id)
        self._teacher_detector = TeacherDetector(module_info)
        needs_token_losses = (
            self._options.needs_token_losses or self._needs_positions or history.padding.may_score_padding
        )
        history.fused_detector.begin_step(needs_token_losses)
        self._recorder = self._create_recorder()
        overwrite_detector = None if history.uses_loss_calls else OverwriteDetector()
        self._mode = LossTracingMode(self._recorder, overwrite_detector=overwrite_detector)
        self._module_tracker = ModuleTracker(self._mode, self._teacher_detector, self._scan_id, history.fused_detector)

    def _release_tensors(self) -> None:
        if self._recorder is not None:
            self._recorder.tracer.remove_tags()
        self._history.fused_detector.end_step()
        self._extracted = None
        self._module_tracker = None

    def _is_skipped(self) -> bool:
        step = self._step
        if step.is_skipped:
            return True
        if step.extract is not None:
            return self._extracted is None
        has_loss = self._recorder is not None and (self._recorder.calls.last or self._recorder.backward_roots.last)
        return step.outputs is None and not has_loss

    def _send_records(self) -> PendingBatch:
        history = self._history
        arguments = self._parse_outputs()
        returned = None if arguments is None else self._score_outputs(arguments)
        if self._recorder is not None and self._recorder.has_compiled_code:
            history.has_compiled_code = TracingHooks.has_seen_compiled_code = True
        history.step_count += 1
        history.padding.step_count += 1

        if returned is not None and not history.needs_analysis(returned) and not self._needs_positions:
            return self._send_outputs_only(returned)

        if self._recorder is None:  # an empty trace still has nodes for the batch tensors
            self._recorder = self._create_recorder()
            self._teacher_detector = TeacherDetector(ModuleInfo())
        if returned is not None and arguments is not None:
            returned.register_nodes(arguments, self._recorder.tracer)
        analysis = self._create_analysis(self._recorder, returned)
        containers = _get_input_containers(analysis)
        is_deferred = self._can_defer and returned is None and self._is_deferrable(self._recorder)
        if is_deferred:
            clone_host_tensors(containers)
        containers += map(vars, self._recorder.tracer.records_with_tensors.to_list())
        return PendingBatch(
            copy=HostCopy(containers, self._recorder.tracer.streams),
            read=analysis.build_token_batch,
            affects_later_steps=analysis.is_verification_step and not history.is_loss_source_verified,
            is_deferred=is_deferred,
        )

    def _is_deferrable(self, recorder: LossCallRecorder) -> bool:
        """Return whether the step is small and made one loss call, after steps that have resolved the loss source."""
        link = recorder.calls.last
        if self._history.step_count <= _WARMUP_STEPS or not self._history.uses_loss_calls or not link or link.previous:
            return False
        call: LossCall = link.item
        if call.verification or call.has_mean_only:  # the analysis of a fused loss decides how the next is scored
            return False
        numel = sum([tensor.numel() for sub_batch in self._sub_batches for tensor in sub_batch.tensors.values()])
        return numel + call.ids.numel() <= _MAX_DEFERRABLE_NUMEL

    def _send_outputs_only(self, returned: ReturnedLosses) -> PendingBatch:
        """Take the fast path for returned losses that need no information from the trace."""
        (sub_batch,) = self._sub_batches
        sub_batch.release()
        loss = _get_returned_loss(self._step.outputs)
        containers = [*returned.get_tensor_containers(), loss]
        if sub_batch.needs_contents:
            containers.append(sub_batch.tensors)
        streams = () if self._recorder is None else self._recorder.tracer.streams
        return PendingBatch(
            HostCopy(containers, streams), functools.partial(returned.load_scored_tokens, sub_batch, loss)
        )

    def _parse_outputs(self) -> dict[str, Any] | None:
        if self._step.extract is None:
            return parse_step_outputs(self._step.outputs)
        arguments = parse_step_outputs(self._extracted)
        if arguments is None:
            actual = describe_outputs(self._extracted)
            raise UnsupportedStepError(f"Expected token losses from `extract`, but got {actual}. {OUTPUT_FORMS_HINT}")
        return arguments

    def _score_outputs(self, arguments: dict[str, Any]) -> ReturnedLosses | None:
        """Score the returned mapping. Return None if it is not explicit and earlier steps used a loss call."""
        history = self._history
        returned = ReturnedLosses(arguments, is_extracted=self._step.extract is not None)
        if history.uses_loss_calls and not returned.is_explicit:
            return None
        if self._recorder is not None:  # the returned tensors may come from the stream of the loss call
            wait_for_streams(self._recorder.tracer.streams)
        returned.compute_losses(arguments, self._options, is_first_step=not history.has_accepted_step)
        if returned.error_message is None and history.output_verification is VerificationLevel.NONE:
            returned.compute_alternatives(arguments, self._options)
        if returned.has_logits and self._mode is not None and self._mode.overwrite_detector is not None:
            returned.logit_samples = self._mode.overwrite_detector.get_value_samples(arguments["preds"])
        return returned

    def _create_analysis(self, recorder: LossCallRecorder, returned: ReturnedLosses | None) -> StepAnalysis:
        step = self._step
        step_count = self._history.step_count
        if recorder.tracer.compiled_outputs.last is not None:
            recorder.tracer.clone_compiled_outputs()
        loss = _get_returned_loss(step.outputs)
        loss_roots = recorder.backward_roots.to_list()
        is_loss_constant = False
        if loss and isinstance(loss[0], Tensor):
            root = recorder.tracer.get_node(loss[0])
            loss_roots.append(root)
            is_loss_constant = root.kind == CONSTANT if root else loss[0].requires_grad and loss[0].is_leaf
            if returned is None and root is not None and root.kind == LOSS and root.op is None:
                loss = []  # the analysis never reads the value of a call's own result, so it needs no copy
        has_untraceable_kernel = bool(
            self._mode and self._mode.overwrite_detector and self._mode.overwrite_detector.has_untraceable_kernel
        )
        labels = {}
        if self._options.group_by is not None:
            labels["groups"] = BatchLabels("group_by", self._options.group_by, self._sub_batches)
        if self._options.sample_id is not None and self._options.keeps_sequence_records:
            labels["sample_ids"] = BatchLabels("sample_id", self._options.sample_id, self._sub_batches)
        resolver = ProvenanceResolver(recorder.tracer, self._sub_batches)
        analysis = StepAnalysis(
            options=self._options,
            history=self._history,
            model=step.model,
            sub_batches=self._sub_batches,
            recorder=recorder,
            teacher_detector=self._teacher_detector,
            resolver=resolver,
            loss_roots=loss_roots,
            loss=loss,
            returned=returned,
            labels=labels,
            is_traced_step=step.is_traced_step,
            token_selector=TokenSelector(
                self._history.padding,
                resolver,
                recorder.tracer.reorders_rows,
                self._needs_positions,
                detects_padding=self._options.ignore_index is not None,
            ),
            is_verification_step=step_count <= _WARMUP_STEPS or step_count % _RESOLUTION_INTERVAL == 0,
            is_loss_constant=is_loss_constant,
            may_have_untraced_calls=not step.is_traced_step or recorder.has_compiled_code or has_untraceable_kernel,
            no_calls_message=self._get_no_calls_message(recorder, bool(loss or loss_roots), has_untraceable_kernel),
        )
        for sub_batch in self._sub_batches:
            sub_batch.release()
        return analysis

    def _get_no_calls_message(self, recorder: LossCallRecorder, has_loss: bool, has_untraceable_kernel: bool) -> str:
        if not self._step.is_traced_step:
            return f"The step returned no token losses, and `watch=False` traces no loss call. {OUTPUT_FORMS_HINT}"
        if not has_loss and self._step.outputs is not UNSET:
            return NO_LOSS
        if recorder.has_compiled_code:
            return (
                "The step made no loss call that can be traced in compiled code. `torch.compile` bypasses a call in "
                "an activation checkpoint, or by an `nn.CrossEntropyLoss` that the compiled code constructs. Return "
                "`logits`, `target` and the `mask` of the counted targets along with the loss."
            )
        if has_untraceable_kernel:
            return (
                "The step made no loss call outside a custom kernel, and a kernel cannot be traced. "
                'Return `"mean_nll": loss, "tokens": count` along with the loss.'
            )
        return (
            f"The step made no loss call that can be traced. {RETURN_LOSSES_HINT} If compiled code constructs an "
            "`nn.CrossEntropyLoss`, whose call is untraceable, use `F.cross_entropy` there instead."
        )


def _get_input_containers(analysis: StepAnalysis) -> list[TensorContainer]:
    """Return the containers of the tensors that the host needs, except the trace's own copies."""
    containers: list[TensorContainer] = [analysis.loss]
    containers += [sub_batch.tensors for sub_batch in analysis.sub_batches]
    if analysis.returned is not None:
        containers += analysis.returned.get_tensor_containers()
    containers += [labels.by_sub_batch for labels in analysis.labels.values()]
    return containers


def _get_returned_loss(outputs: object) -> list[Tensor | float]:
    """Return the scalar loss, if there is one, in a list that `HostCopy` can update."""
    loss = outputs.get("loss") if type(outputs) is not Tensor and isinstance(outputs, Mapping) else outputs
    if isinstance(loss, Tensor):
        return [loss] if loss.numel() == 1 and loss.is_floating_point() else []
    return [loss] if isinstance(loss, int | float) else []
