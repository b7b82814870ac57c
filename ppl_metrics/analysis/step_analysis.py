"""Build a `TokenBatch` on the host from the records of one step."""

import functools
from dataclasses import dataclass, field

from torch import Tensor, nn

from ppl_metrics.analysis.loss_selection import LossSelector
from ppl_metrics.analysis.output_check import VerificationLevel, check_outputs
from ppl_metrics.analysis.provenance import ProvenanceResolver
from ppl_metrics.analysis.step_outputs import OUTPUT_FORMS_HINT, ReturnedLosses, is_skipped_for_nonfinite_loss
from ppl_metrics.analysis.token_selection import PaddingHistory, TokenSelector
from ppl_metrics.analysis.token_weights import is_multiplied_by_zero
from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.labels import BatchLabels
from ppl_metrics.data.prompts import find_model_inputs
from ppl_metrics.data.token_batch import BoolArray, TokenBatch, TokenLabels, make_token_batch
from ppl_metrics.tracing.fused_losses import FusedLossDetector
from ppl_metrics.tracing.graph import CONSTANT, IDS, LOSS, Node
from ppl_metrics.tracing.loss_calls import LossCall, LossCallRecorder
from ppl_metrics.tracing.module_tracker import TeacherDetector
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import UnsupportedStepError, make_option_diagnostic


@dataclass
class StepHistory:
    """The state that the analysis carries between the steps of one dataloader."""

    step_count: int = 0
    source_description: str | None = None  # describes the loss call or the outputs that the metrics come from
    uses_loss_calls: bool = False
    uses_outputs: bool = False
    returns_traced_loss: bool = False  # some step's loss came from its loss calls
    needs_tracing: bool = True
    has_compiled_code: bool = False
    fused_detector: FusedLossDetector = field(default_factory=FusedLossDetector)
    padding: PaddingHistory = field(default_factory=PaddingHistory)
    output_verification: VerificationLevel = VerificationLevel.NONE

    @property
    def has_accepted_step(self) -> bool:
        return self.uses_loss_calls or self.uses_outputs

    def needs_analysis(self, returned: ReturnedLosses) -> bool:
        """Return whether `returned` must still be checked against the loss, or searched for padding."""
        specifies_tokens = returned.error_message is None and (returned.has_mask or returned.is_mean)
        return not specifies_tokens or self.output_verification is not VerificationLevel.COMPLETE

    @property
    def is_loss_source_verified(self) -> bool:
        return self.uses_loss_calls or (self.uses_outputs and self.output_verification is VerificationLevel.COMPLETE)


@dataclass
class StepAnalysis:
    """The records of one step. They reference neither activations nor the batch."""

    options: Options
    history: StepHistory
    model: nn.Module | None
    sub_batches: list[SubBatch]
    recorder: LossCallRecorder
    teacher_detector: TeacherDetector
    resolver: ProvenanceResolver
    loss_roots: list[Node | None]  # the losses that the step returned or called `backward` on
    loss: list[Tensor | float]  # the returned loss, if any; a list, so that `HostCopy` can replace it in place
    returned: ReturnedLosses | None
    labels: dict[str, BatchLabels]  # keyed by `TokenBatch` field name
    is_traced_step: bool
    token_selector: TokenSelector
    is_verification_step: bool  # all ranks analyze this step before the next, as scoring a DTensor is a collective
    is_loss_constant: bool  # the returned loss depends on no other tensor
    may_have_untraced_calls: bool  # the step was not traced, or it ran compiled code or a custom kernel
    no_calls_message: str  # the error message if the step has neither loss calls nor returned losses
    _targets: list[Node] = field(default_factory=list, init=False)  # the traced targets of the counted tokens

    def build_token_batch(self) -> TokenBatch | None:
        """Return the counted tokens, or None if the step skipped its batch."""
        returned = self.returned
        # Many steps return logits for other purposes, so a loss call takes precedence, even if it is rejected.
        if returned and (returned.is_explicit or self.history.uses_outputs or not self._selector.candidates):
            batch = self._build_from_outputs(returned)
        elif self._is_skipped():
            return None
        elif self.history.uses_outputs:
            raise UnsupportedStepError(
                f"Expected every step to return token losses, as earlier steps did, but found none. {OUTPUT_FORMS_HINT}"
            )
        else:
            batch = self._build_from_calls()
        if batch is None:
            return None
        batch.sampler_infos = [sub_batch.finalize_sampler_info() for sub_batch in self.sub_batches]
        for name, labels in self.labels.items():
            setattr(batch, name, self._expand_labels(labels, batch))
        needs_inputs = self.options.keeps_sequence_records or any(
            sampler_info.duplicate_count or sampler_info.has_duplicated_samples for sampler_info in batch.sampler_infos
        )
        if needs_inputs and batch.token_positions is not None and batch.ids is not None:
            pad_ids = [0, self.options.ignore_index or 0]
            batch.token_positions.inputs = [
                find_model_inputs(sub_batch, index, batch.token_positions, batch.ids, pad_ids)
                for index, sub_batch in enumerate(self.sub_batches)
            ]
        return batch

    @functools.cached_property
    def _calls(self) -> list[LossCall]:
        return self.history.fused_detector.verify_calls(self.recorder.calls.to_list())

    @functools.cached_property
    def _selector(self) -> LossSelector:
        return LossSelector(
            self._calls, self.recorder, self.teacher_detector, self.loss_roots, self.resolver, self.options, self.model
        )

    def _is_skipped(self) -> bool:
        """Return whether the loss is a constant or a multiple of 0, as under DDP, where a step cannot return None."""
        traced_roots = [root for root in self.loss_roots if root is not None and root.kind == LOSS]
        if traced_roots and traced_roots[-1].op is None:  # the result of a loss call itself
            self.history.returns_traced_loss = True
            return False
        is_zero = bool(self.loss and self.loss[0] == 0)
        calls = self.recorder.calls.to_list()
        if not calls or (is_zero and not self.recorder.should_score_calls):
            return is_zero
        if is_zero and not all(call.nll[call.scored].isfinite().all() for call in calls):
            return True
        if traced_roots:
            self.history.returns_traced_loss = True
            return all(map(is_multiplied_by_zero, traced_roots))

        backward_roots = self.recorder.backward_roots.to_list()
        if backward_roots and all(root is not None and root.kind == CONSTANT for root in backward_roots):
            return True
        if is_zero and not self._calls:
            return True
        # An evaluation step may always return a placeholder, or a metric that happens to be 0.
        is_loss = self.history.returns_traced_loss or (not backward_roots and any(call.has_gradient for call in calls))
        return is_loss and (is_zero or self.is_loss_constant)

    def _expand_labels(self, labels: BatchLabels, batch: TokenBatch) -> TokenLabels | None:
        """Return one label per token, or None if the rows that the labels belong to cannot be verified."""
        token_labels = labels.expand_to_tokens(batch)
        if token_labels is None or len(token_labels.names) < 2:
            return token_labels
        assert batch.token_positions is not None
        if batch.token_positions.is_traced or not self._has_untraced_rows():
            return token_labels
        message = (
            f"`{labels.option}` needs targets that come from the tensors of the batch, but the step builds them from "
            "other objects, such as Python lists, so their row order cannot be verified. Build them in `collate_fn`."
        )
        batch.diagnostics.append(make_option_diagnostic(labels.option, message))
        return None

    def _has_untraced_rows(self) -> bool:
        """Return whether the targets are ids that no traced operation connects to the batch or to activations."""
        visited = set(self._targets)
        stack = list(visited)
        has_untraced_ids = False
        while stack:
            node = stack.pop()
            if node in self.resolver.batch_nodes or node.is_derived_from_floats:
                return False
            sources = [node.pointwise_source] if node.op is None else [operand.node for operand in node.op.operands]
            has_untraced_ids |= node.kind == IDS and sources == [None] and not node.is_broadcast
            stack += [source for source in sources if source is not None and source not in visited]
            visited.update(filter(None, sources))
        return has_untraced_ids

    def _build_from_calls(self) -> TokenBatch:
        if self.recorder.error_message:
            raise UnsupportedStepError(self.recorder.error_message)
        if not self._selector.candidates:
            raise UnsupportedStepError(self.no_calls_message)
        # No shift is applied here, because each call was scored on exactly the logits and targets that it received.
        candidate, counted = self._selector.select_candidate(
            is_before_first_accepted_step=not self.history.uses_loss_calls
        )
        batch, _ = make_token_batch(candidate.losses)
        batch.num_classes = candidate.num_classes

        targets = self._targets = [call.target for call in candidate.calls]
        batch.has_mean_only = candidate.calls[0].has_mean_only
        selected = self.token_selector.select_sliced_tokens(batch, counted, targets, is_explicit=False)
        if selected is None:
            provenances = self.resolver.resolve_provenances(targets)
            locator = self.token_selector.create_locator(provenances, counted)
            if self.options.loss_call is None and locator.has_repeated_targets(counted):
                candidate.exclusion_reason = "it scores some tokens more than once, as in multi-token prediction"
                raise self._selector.make_rejection_error()
            counted = self.token_selector.exclude_padding(batch, counted, locator)
            batch = self.token_selector.select_tokens(batch, counted, locator, is_explicit=False)
        else:
            batch = selected
        self.history.uses_loss_calls = True
        self.history.source_description = self.history.source_description or candidate.format_description(
            batch.token_count, self.model
        )
        return batch

    def _build_from_outputs(self, returned: ReturnedLosses) -> TokenBatch | None:
        history = self.history
        batch, scored = returned.load_batch()
        if is_skipped_for_nonfinite_loss(batch, scored, self.loss):
            return None
        # The calls are not scored once the check is complete, unless the returned loss is the reference.
        calls = self.recorder.calls.to_list()
        if self.recorder.should_score_calls or not calls:
            selector = self._selector if calls and not self.recorder.error_message else None
            loss = self.loss[0] if self.loss else None
            evidence = check_outputs(
                returned, batch, scored, selector, loss, self.may_have_untraced_calls, self.sub_batches
            )
            if self.is_verification_step:
                history.output_verification = max(history.output_verification, evidence)
        # A kernel may overwrite the logits in a later step, and ending the tracing would recompile compiled code.
        history.needs_tracing = history.needs_analysis(returned) or returned.has_logits or history.has_compiled_code
        if scored is not None:
            batch = self._select_returned_tokens(returned, batch, scored)
        if self.is_traced_step:
            self._targets = [*returned.nodes, *(call.target for call in calls)]
        self.history.uses_outputs = True
        self.history.source_description = self.history.source_description or returned.description
        return batch

    def _select_returned_tokens(self, returned: ReturnedLosses, batch: TokenBatch, scored: BoolArray) -> TokenBatch:
        selected = self.token_selector.select_sliced_tokens(batch, scored, returned.nodes[:1], returned.has_mask)
        if selected is not None:
            return selected
        provenance = returned.resolve_provenance(self.resolver, batch.ids, scored)
        locator = self.token_selector.create_locator([provenance], scored)
        if not returned.has_mask:
            scored = self.token_selector.exclude_padding(batch, scored, locator)
        returned.apply_left_padding(locator)
        return self.token_selector.select_tokens(batch, scored, locator, is_explicit=returned.has_mask)
