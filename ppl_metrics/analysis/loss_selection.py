"""Select the loss calls of a step that compute the language-modeling loss, and the tokens that it counts.

1. Exclude a teacher's call (tracing/module_tracker.py), a call whose targets are indices rather than data, and a call
   with one target per sample if another call has more.
2. Group the calls into candidates. A candidate has one `num_classes` and scores each token once, in one or more calls.
3. The step's loss must be linear in the candidate. A token is counted if its weight is nonzero (token_weights.py).
4. Otherwise reject the step and list the candidates. `loss_call` indexes that list and overrides rules 1 to 3.
5. Padding is detected from the values of the batch (padding.py).

Candidates are only ever excluded for a stated reason; they are never ranked.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ppl_metrics.analysis.provenance import Origin, Provenance, ProvenanceResolver, get_source_indices
from ppl_metrics.analysis.token_weights import LossGraph, NonlinearLossError
from ppl_metrics.data.batch import SubBatch, is_mask_or_positions
from ppl_metrics.data.token_batch import BoolArray, FloatArray, IntArray
from ppl_metrics.scoring.token_losses import HostLosses
from ppl_metrics.tracing.graph import CONSTANT, DATA, LOSS, Node, concat_flat
from ppl_metrics.tracing.loss_calls import LossCall, LossCallRecorder
from ppl_metrics.tracing.module_tracker import TeacherDetector
from ppl_metrics.utilities import transfer
from ppl_metrics.utilities.checks import INTEGER_DTYPES
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import UnsupportedStepError

_ALL_EXCLUDED_MESSAGE = "Expected one token-level loss in the step, but found only excluded candidates."

# Each comparison of candidates costs a pass over the step's calls, so these limits keep the total time linear.
_MAX_OPEN_GROUPS = 128  # a call can join only one of this many most recent candidates
_MAX_CANDIDATES = 32  # the number that are compared, and that a message lists

_OriginsBySample = dict[tuple[int | None, int | None], set[Origin]]  # keyed by (sub_batch, listed_sample)


class LossCandidate:
    """The calls that compute one token-level loss in chunks. `exclusion_reason` is empty unless it is excluded."""

    def __init__(self, calls: list[LossCall], exclusion_reason: str = "") -> None:
        self.calls = calls
        self.exclusion_reason = exclusion_reason
        self.num_classes = calls[0].num_classes

    @functools.cached_property
    def losses(self) -> HostLosses:
        """The per-target values of all calls, each of shape [targets]."""
        has_predictions = self.calls[0].correct is not None or self.calls[0].entropy is not None
        names = HostLosses._fields if has_predictions else ("nll", "scored", "ids")
        return HostLosses(*map(self.concat_field, names))  # type: ignore[arg-type]

    def concat_field(self, name: str) -> NDArray[Any] | None:
        first, *others = self.calls
        values = getattr(first, name)
        if values is not None and others:
            values = concat_flat([getattr(call, name) for call in self.calls])
        return None if values is None else transfer.to_numpy(values).ravel()

    def format_description(self, target_count: int, model: nn.Module | None) -> str:
        call = self.calls[0]
        calls = call.function if len(self.calls) == 1 else f"{len(self.calls):,} calls to {call.function}"
        module = _format_submodule(call.modules, model) if call.modules else ""
        return f"{calls} at {call.call_site}{module}, {target_count:,} targets over {self.num_classes:,} classes"

    def check_constant_rows(self, counted: BoolArray) -> None:
        """Reject masked logits: every row of an untrained model may be constant, but a subset implies a mask."""
        chunks = [
            torch.zeros_like(call.scored) if call.is_constant_row is None else call.is_constant_row
            for call in self.calls
        ]
        is_constant_row = concat_flat(chunks).numpy()[counted]
        if is_constant_row.any() and not is_constant_row.all():
            raise UnsupportedStepError(
                f"The step masks the logits of some tokens, but {self.calls[0].function} still scores those tokens. "
                "Mask the per-token losses instead."
            )

    def check_target_values(self, counted: BoolArray, normalizers: FloatArray) -> None:
        """Reject gathered target values that are not log-probabilities, or that were rounded to 16 bits."""
        function = self.calls[0].function
        target_values = self.concat_field("target_values")
        assert target_values is not None
        if not self.match_log_probs(normalizers)[counted].all():
            raise UnsupportedStepError(
                f"Expected the input of {function} to be the log-probabilities of its targets, but found other scores. "
                "Return `logits`, `target` and `mask` from the step."
            )
        has_untraced_logits = any(call.is_from_log_probs for call in self.calls)
        if has_untraced_logits and _has_rounding_error(target_values[counted], self.losses.nll[counted], normalizers):
            raise UnsupportedStepError(
                f"The input of {function} is 16-bit log-probabilities, which are too imprecise, and their logits were "
                "not traced. Compute them with `log_softmax(logits.float(), -1)`."
            )

    def match_log_probs(self, normalizers: FloatArray) -> BoolArray:
        """Return whether each target value is a log-probability of either sign, or a logit with a traced logsumexp."""
        target_values = self.concat_field("target_values")
        nll = self.losses.nll
        assert target_values is not None
        rtol = 4 * torch.finfo(torch.bfloat16).eps if is_16_bit(target_values) else 1e-5
        with np.errstate(invalid="ignore"):
            matches: BoolArray = np.abs(np.abs(target_values) - nll) <= 0.01 + rtol * nll
            log_sums = nll + target_values
            matches |= is_close_to_any(log_sums, normalizers, tolerance=0.01 + rtol * np.abs(log_sums))
        matches |= ~np.isfinite(nll)
        return matches


def _has_rounding_error(target_values: FloatArray, nll: FloatArray, normalizers: FloatArray) -> bool:
    with np.errstate(invalid="ignore"):
        error = np.abs(np.abs(target_values) - nll)
        log_sums = nll + target_values
        are_logits = len(normalizers) and is_close_to_any(log_sums, normalizers, 0.05 * np.abs(log_sums)).all()
    return is_16_bit(target_values) and not are_logits and bool((error > 1e-6).any())


def _is_loss_call(call: LossCall, normalizers: FloatArray) -> bool:
    """Return whether a manual gather selects log-probabilities. Masked entries are 0 and are ignored."""
    candidate = LossCandidate([call])
    is_unmasked = candidate.losses.scored & (candidate.concat_field("target_values") != 0)
    return bool(2 * candidate.match_log_probs(normalizers)[is_unmasked].sum() >= is_unmasked.sum())


def is_close_to_any(values: FloatArray, references: FloatArray, tolerance: FloatArray) -> BoolArray:
    """Return whether each element of `values` is within `tolerance` of some element of the sorted `references`."""
    start = np.searchsorted(references, values - tolerance)
    is_close: BoolArray = np.searchsorted(references, values + tolerance, "right") > start
    return is_close


def is_16_bit(values: FloatArray) -> bool:
    """Return whether all `values` are exactly representable in a 16-bit float, regardless of their dtype."""
    tensor = torch.from_numpy(values[np.isfinite(values)])
    return any(torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) for dtype in (torch.bfloat16, torch.float16))


def _format_submodule(module_stack: tuple[nn.Module, ...], model: nn.Module | None) -> str:
    """Return " in `name`" for the innermost named module of `module_stack` that is not a torch loss module."""
    root = module_stack[0] if model is None else model
    names = {id(module): name for name, module in root.named_modules() if name}
    for module in reversed(module_stack):
        if id(module) in names and not type(module).__module__.startswith("torch.nn.modules.loss"):
            return f" in `{names[id(module)]}`"
    return ""


class _GroupKey(NamedTuple):
    """The properties that all calls of one candidate share."""

    exclusion_reason: str
    num_classes: int
    takes_log_probs: bool
    is_manual: bool
    is_metric_update: bool


@dataclass
class _CallGroup:
    """Calls that score disjoint tokens of the same tensors."""

    call_indices: list[int]
    key: _GroupKey
    is_scored: BoolArray  # indexed by source index
    origins: _OriginsBySample = field(default_factory=dict)

    def can_add(self, key: _GroupKey, origins: _OriginsBySample, source_indices: IntArray) -> bool:
        has_same_origins = all(self.origins.get(sample, value) == value for sample, value in origins.items())
        return self.key == key and has_same_origins and not self.is_scored[source_indices].any()


def _group_loss_calls(
    calls: list[LossCall], get_exclusion_reason: Callable[[LossCall], str], resolver: ProvenanceResolver
) -> list[LossCandidate]:
    """Group `calls` into candidates (rule 2), ordered by their first call."""
    if len(calls) <= 1:
        return [LossCandidate([call], get_exclusion_reason(call)) for call in calls]
    keys = [
        _GroupKey(
            get_exclusion_reason(call),
            call.num_classes,
            call.target_values is not None,
            call.is_manual,
            call.is_metric_update,
        )
        for call in calls
    ]
    provenances = resolver.resolve_provenances([call.target for call in calls])

    groups: list[_CallGroup] = []
    for call_indices, source_indices in _partition_by_call_site(calls, keys, provenances):
        key = keys[call_indices[0]]
        origins = _group_origins_by_sample(provenances[call_indices[0]])
        open_groups = groups[-_MAX_OPEN_GROUPS:]
        group = next((group for group in open_groups if group.can_add(key, origins, source_indices)), None)
        if group is None:
            group = _CallGroup([], key, np.zeros(resolver.next_index, dtype=bool))
            groups.append(group)
            if len(open_groups) == _MAX_OPEN_GROUPS:
                open_groups[0].is_scored = np.zeros(0, dtype=bool)
        group.call_indices += call_indices
        group.is_scored[source_indices] = True
        group.origins.update(origins)
    return [
        LossCandidate([calls[index] for index in sorted(group.call_indices)], group.key.exclusion_reason)
        for group in groups
    ]


def _partition_by_call_site(
    calls: list[LossCall], keys: list[_GroupKey], provenances: list[Provenance]
) -> list[tuple[list[int], IntArray]]:
    """Return (call indices, source indices) per call site, or per call where one site serves several heads."""
    calls_by_site = defaultdict(list)
    for index, call in enumerate(calls):
        calls_by_site[keys[index], call.call_site, provenances[index].origins].append(index)

    def get_known_indices(call_indices: list[int]) -> IntArray:
        source_indices = get_source_indices([provenances[index].index_tensor for index in call_indices])
        return source_indices[source_indices > 0]

    partitions = []
    for call_indices in calls_by_site.values():
        source_indices = get_known_indices(call_indices)
        if len(np.unique(source_indices)) == len(source_indices):
            partitions.append((call_indices, source_indices))
        else:
            partitions += [([index], get_known_indices([index])) for index in call_indices]
    return sorted(partitions, key=lambda partition: partition[0][0])


def _group_origins_by_sample(provenance: Provenance) -> _OriginsBySample:
    origins = defaultdict(set)
    for origin in provenance.origins:
        origins[origin.sub_batch, origin.listed_sample].add(origin)
    return origins


class LossSelector:
    """Applies rules 1 to 4 to one step. `loss_roots` are the losses that it returned or called `backward` on."""

    def __init__(
        self,
        calls: list[LossCall],
        recorder: LossCallRecorder,
        teacher_detector: TeacherDetector,
        loss_roots: list[Node | None],
        resolver: ProvenanceResolver,
        options: Options,
        model: nn.Module | None,
    ) -> None:
        self._teacher_detector = teacher_detector
        self._resolver = resolver
        self._options = options
        self._model = model
        self._recorder = recorder
        self._calls = [call for call in calls if not call.is_manual or _is_loss_call(call, self._normalizers)]
        self._loss_roots = loss_roots
        self._teacher_calls = teacher_detector.find_teacher_calls(self._calls, recorder.compiled_embeddings.to_list())
        self.candidates = _group_loss_calls(self._calls, self._get_exclusion_reason, resolver)

    @functools.cached_property
    def _graph(self) -> LossGraph:
        return LossGraph(self._calls, self._recorder.tracer.loss_ops.to_list(), self._loss_roots)

    @functools.cached_property
    def _normalizers(self) -> FloatArray:
        chunks = [transfer.to_numpy(normalizer.values).ravel() for normalizer in self._recorder.normalizers.to_list()]
        return np.sort(np.concatenate([np.zeros(0), *chunks]))

    def select_candidate(self, is_before_first_accepted_step: bool) -> tuple[LossCandidate, BoolArray]:
        """Return the candidate and its mask of counted targets."""
        index = self._options.loss_call
        if index is not None:
            if index >= len(self.candidates):
                raise self.make_rejection_error(
                    f"Expected `loss_call` to be less than {len(self.candidates)}, the number of losses in the step, "
                    f"but got {index}. Stages with different loss calls need separate callbacks."
                )
            return self.candidates[index], self._compute_validated_mask(self.candidates[index])

        remaining = self.apply_exclusions(is_before_first_accepted_step)
        if len(self._calls) == 1 and remaining and self._calls[0].is_reduced:  # the common step
            return remaining[0], self._compute_validated_mask(remaining[0])
        if len(remaining) > _MAX_CANDIDATES:
            raise self.make_rejection_error(f"Expected one token-level loss in the step, but found {len(remaining)}.")
        masks = self._compute_masks(remaining)
        if not masks:
            raise self.make_rejection_error()
        first, *others = masks.items()
        if not all(_have_equal_totals(first, other) for other in others):
            raise self.make_rejection_error(f"Expected one token-level loss in the step, but found {len(masks)}.")
        return first

    def find_counted_tokens(self, candidate: LossCandidate) -> BoolArray | None:
        """Return the mask of counted targets, or None if the step's loss may not be the NLL of `candidate`."""
        self._recorder.check_probabilities(candidate.calls)
        try:
            return self._compute_validated_mask(candidate)
        except NonlinearLossError as error:
            return candidate.losses.scored if error.has_mixed_signs else None
        except UnsupportedStepError:
            return candidate.losses.scored if candidate.calls[0].target_values is None else None

    def _count_tokens(self, candidate: LossCandidate) -> int:
        try:
            return int(self._compute_mask(candidate, is_user_selected=True).sum())
        except UnsupportedStepError:
            return int(candidate.losses.scored.sum())

    def make_rejection_error(self, message: str = _ALL_EXCLUDED_MESSAGE) -> UnsupportedStepError:
        """Return an error with `message` and the numbered list of candidates (rule 4)."""
        lines = [f"{message} Set `loss_call` to an index below."]
        for index, candidate in enumerate(self.candidates[:_MAX_CANDIDATES]):
            suffix = f" (excluded: {candidate.exclusion_reason})" if candidate.exclusion_reason else ""
            description = candidate.format_description(self._count_tokens(candidate), self._model)
            lines.append(f"  {index}: {description}{suffix}")
        if len(self.candidates) > _MAX_CANDIDATES:
            lines.append(f"  and {len(self.candidates) - _MAX_CANDIDATES:,} more")
        return UnsupportedStepError("\n".join(lines))

    # Rule 1: exclusions

    def apply_exclusions(self, is_before_first_accepted_step: bool) -> list[LossCandidate]:
        """Return the candidates that may be the language-modeling loss."""
        if len(self.candidates) > 1:
            self._exclude_classifiers()
            self._exclude_metric_updates()
        remaining = self._get_remaining_candidates()
        if (
            len(remaining) == 1
            and is_before_first_accepted_step
            and (reason := self._get_ambiguity_reason(remaining[0]))
        ):
            remaining.pop().exclusion_reason = reason
        return remaining

    def is_teacher_loss(self, candidate: LossCandidate) -> bool:
        return candidate.calls[0] in self._teacher_calls

    def _get_remaining_candidates(self) -> list[LossCandidate]:
        return [candidate for candidate in self.candidates if not candidate.exclusion_reason]

    def _get_exclusion_reason(self, call: LossCall) -> str:
        if call in self._teacher_calls:
            return "its logits do not come from a module that is being trained"
        # Integers of kind `DATA` derive only from masks and positions, so they can be data only if they are bits.
        if call.target.kind in (CONSTANT, LOSS) or (call.target.kind == DATA and call.num_classes > 2):
            return "its targets are indices, not data"
        return ""

    def _exclude_classifiers(self) -> None:
        remaining = self._get_remaining_candidates()
        if all(map(self._has_one_target_per_sample, remaining)):
            return
        for candidate in filter(self._has_one_target_per_sample, remaining):
            candidate.exclusion_reason = "it has one target per sample"

    def _exclude_metric_updates(self) -> None:
        remaining = self._get_remaining_candidates()
        updates = [
            candidate
            for candidate in remaining
            if candidate.calls[0].is_metric_update and not self._graph.contributes_to_loss(candidate.calls)
        ]
        if len(updates) < len(remaining):
            for candidate in updates:
                candidate.exclusion_reason = "it updates a metric, and is not a part of the step's loss"

    def _has_one_target_per_sample(self, candidate: LossCandidate) -> bool:
        return len(candidate.losses.nll) <= count_rows(self._resolver.sub_batches)

    def _get_ambiguity_reason(self, candidate: LossCandidate) -> str:
        """Return why the only remaining candidate may not be the language-modeling loss, which may be untraced."""
        if self._may_be_teacher_loss(candidate):
            return "it may be a teacher's loss, as the step's loss omits it and two models produced such logits"
        if self._may_be_classifier_loss(candidate):
            return "it may be a classifier's loss, as its classes are not the token ids of the batch"
        if self._has_constant_targets(candidate):
            return "its targets are all the same class, as in a sampled softmax, so they are indices, not data"
        return ""

    def _has_constant_targets(self, candidate: LossCandidate) -> bool:
        """Return whether all targets are one class, although the ids of the batch vary."""
        assert candidate.losses.ids is not None
        ids = candidate.losses.ids[candidate.losses.scored]
        sub_batches = self._resolver.sub_batches
        if len(ids) <= 2 * count_rows(sub_batches) or np.ptp(ids):
            return False
        return any(len(tensor.unique()) > 2 for sub_batch in sub_batches for tensor in find_id_tensors(sub_batch))

    def _may_be_teacher_loss(self, candidate: LossCandidate) -> bool:
        call = candidate.calls[0]
        if call.has_gradient or not self._graph.has_loss_root or self._graph.contributes_to_loss(candidate.calls):
            return False
        # A validation step may return the loss of a frozen EMA model and only log the loss of the trained model.
        returns_frozen_loss = self._graph.contributes_to_loss(list(self._teacher_calls))
        return returns_frozen_loss or self._teacher_detector.has_ambiguous_teacher(call)

    def _may_be_classifier_loss(self, candidate: LossCandidate) -> bool:
        has_one_target = self._has_one_target_per_sample(candidate)
        has_untraced_terms = self._graph.has_untraced_terms(candidate.calls)
        if not has_one_target and not has_untraced_terms:
            return False
        (provenance,) = self._resolver.resolve_provenances([candidate.calls[0].target])
        target_shapes = {origin.shape for origin in provenance.origins}
        id_tensors = [tensor for sub_batch in self._resolver.sub_batches for tensor in find_id_tensors(sub_batch)]
        if not has_one_target:  # token-classification labels have the shape of the input ids
            id_tensors = [tensor for tensor in id_tensors if tensor.shape in target_shapes]
        if any(tensor.numpy().max(initial=0) >= candidate.num_classes for tensor in id_tensors):
            return True
        return has_one_target and has_untraced_terms and all(len(shape) < 2 for shape in target_shapes)

    # Rule 3: token weights

    def _compute_masks(self, candidates: list[LossCandidate]) -> dict[LossCandidate, BoolArray]:
        """Return each candidate's mask. An unsupported one is ignored only if it is a logged copy of another."""
        masks = {}
        errors: dict[LossCandidate, UnsupportedStepError | None] = {}
        for candidate in candidates:
            try:
                masks[candidate] = self._compute_validated_mask(candidate)
            except NonlinearLossError as error:
                candidate.exclusion_reason = str(error)
                if error.has_mixed_signs:
                    raise self.make_rejection_error() from None
                errors[candidate] = None
            except UnsupportedStepError as error:
                errors[candidate] = error.with_traceback(None)

        for candidate, rejection in errors.items():
            is_copy = any(_contains_nll(candidate, other.losses.nll[counted]) for other, counted in masks.items())
            if not is_copy or self._graph.contributes_to_loss(candidate.calls):
                raise rejection or self.make_rejection_error()
        if len(masks) > 1:
            self._drop_logged_copies(masks)
        return masks

    def _drop_logged_copies(self, masks: dict[LossCandidate, BoolArray]) -> None:
        contributing = [candidate for candidate in masks if self._graph.contributes_to_loss(candidate.calls)]
        for candidate in [candidate for candidate in masks if candidate not in contributing]:
            nll = candidate.losses.nll[masks[candidate]]
            if any(
                _contains_nll(other, nll) or _contains_nll(candidate, other.losses.nll[masks[other]])
                for other in contributing
            ):
                del masks[candidate]

    def _compute_validated_mask(self, candidate: LossCandidate) -> BoolArray:
        self._recorder.check_probabilities(candidate.calls)
        counted = self._compute_mask(candidate, is_user_selected=self._options.loss_call is not None)
        if self._recorder.has_masked_activations:
            candidate.check_constant_rows(counted)
        if candidate.calls[0].target_values is not None:
            candidate.check_target_values(counted, self._normalizers)
        return counted

    def _compute_mask(self, candidate: LossCandidate, is_user_selected: bool) -> BoolArray:
        calls, losses = candidate.calls, candidate.losses
        is_single_reduced_call = len(calls) == 1 and calls[0].is_reduced
        counted = losses.scored if is_single_reduced_call else self._graph.compute_token_mask(calls, is_user_selected)
        if self._options.ignores_token_id:
            counted = counted & (losses.ids != self._options.ignore_index)
        return counted


def _contains_nll(candidate: LossCandidate, nll: FloatArray) -> bool:
    """Return whether every value of `nll` occurs in `candidate`, which implies that both use the same logits."""
    return bool(is_close_to_any(nll, np.sort(candidate.losses.nll), tolerance=1e-6 + 2e-6 * nll).all())


def _have_equal_totals(first: tuple[LossCandidate, BoolArray], second: tuple[LossCandidate, BoolArray]) -> bool:
    nll, other_nll = (candidate.losses.nll[counted].astype(np.float64) for candidate, counted in (first, second))
    if first[0].num_classes != second[0].num_classes or len(nll) != len(other_nll):
        return False
    return math.isclose(nll.sum(), other_nll.sum(), rel_tol=2e-5, abs_tol=1e-6) or math.isnan(nll.sum())


def count_rows(sub_batches: list[SubBatch]) -> int:
    return sum(sub_batch.row_count or 1 for sub_batch in sub_batches)


def find_id_tensors(sub_batch: SubBatch) -> list[Tensor]:
    tensors = [tensor for path, tensor in sub_batch.tensors.items() if not is_mask_or_positions(path)]
    return [tensor for tensor in tensors if tensor.dtype in INTEGER_DTYPES and tensor.ndim > 1]
