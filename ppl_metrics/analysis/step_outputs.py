"""Compute token losses from the mapping that a step, or `extract`, returns."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_metrics.analysis.padding import Padding, reshape_to_rows
from ppl_metrics.analysis.positions import TokenLocator
from ppl_metrics.analysis.provenance import Provenance, ProvenanceResolver
from ppl_metrics.data.batch import SubBatch
from ppl_metrics.data.token_batch import BoolArray, IntArray, TokenBatch
from ppl_metrics.data.update_inputs import flag_probabilities, load_token_batch
from ppl_metrics.scoring.token_losses import DeferredLosses
from ppl_metrics.tracing.graph import IDS, Node
from ppl_metrics.tracing.tracer import Tracer
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import UnsupportedStepError
from ppl_metrics.utilities.transfer import TensorContainer

OUTPUT_FORMS_HINT = "Return `logits` and `target`, `nll` and `mask`, or `mean_nll` and `tokens`."
IGNORED_TOKENS_MESSAGE = (
    "The step returned tokens that its loss ignores, such as padding. Return a `mask` that is 1 for the tokens that "
    "the loss counts, and 0 for all others."
)

_TARGET_KEYS = ("target", "targets", "labels")


def parse_step_outputs(outputs: object) -> dict[str, Any] | None:
    """Return the keyword arguments of `update`, or None if `outputs` matches no input form, as with logits alone."""
    if type(outputs) is Tensor or not isinstance(outputs, Mapping):  # the check for an abstract class is slow
        return None
    arguments = {key: outputs.get(key) for key in ("nll", "mean_nll", "mask", "attention_mask")}
    if arguments["mean_nll"] is not None:  # otherwise "tokens" may be the token ids
        arguments["tokens"] = outputs.get("tokens")
    target_keys = [key for key in _TARGET_KEYS if outputs.get(key) is not None]
    target = outputs[target_keys[0]] if target_keys else None
    arguments = {"preds": outputs.get("logits"), "target": target, **arguments}
    arguments = {key: value for key, value in arguments.items() if value is not None}

    has_logits_and_target = "preds" in arguments and "target" in arguments
    if not (has_logits_and_target or "nll" in arguments or "mean_nll" in arguments):
        return None
    if any(outputs[key] is not target for key in target_keys):
        raise UnsupportedStepError(
            f"Expected one target tensor, but the step returned both `{target_keys[0]}` and `{target_keys[-1]}`. "
            "Remove one, or select one with `extract`."
        )
    return arguments


def describe_outputs(outputs: object) -> str:
    if isinstance(outputs, Mapping):
        return f"the keys {list(outputs)}"
    return "None" if outputs is None else f"a {type(outputs).__name__}"


class ReturnedLosses:
    """One returned mapping. Call `compute_losses` before its logits are freed, and `load_batch` on the host."""

    def __init__(self, arguments: dict[str, Any], is_extracted: bool) -> None:
        # An explicit mapping takes precedence over the loss calls. Any other may be returned for an unrelated purpose.
        self.is_explicit = is_extracted or "mask" in arguments or "mean_nll" in arguments
        self.has_logits = "preds" in arguments
        self.has_mask = "mask" in arguments
        self.is_mean = "mean_nll" in arguments
        self.selects_tokens = self.has_mask or "attention_mask" in arguments  # it may count fewer than the loss does
        self.error_message: str | None = None
        # The losses with one common mistake corrected, keyed by the message that reports the mistake.
        self.alternatives: dict[str, DeferredLosses] = {}
        self.logit_samples: list[Tensor] = []  # taken before and after a custom kernel received the logits
        self.nodes: list[Node] = []
        self._is_extracted = is_extracted
        self._keys = list(arguments)

    @property
    def description(self) -> str:
        names = ", ".join("`logits`" if key == "preds" else f"`{key}`" for key in self._keys)
        description = f"the extracted {names}" if self._is_extracted else f"its returned {names}"
        if self.has_logits:
            description += f", over {self.losses.num_classes:,} classes"
        return description

    # On the device

    def compute_losses(self, arguments: dict[str, Any], options: Options, is_first_step: bool) -> None:
        self.selects_tokens |= options.ignores_token_id
        try:
            self.losses = DeferredLosses(arguments, options.ignore_index, options.shift, options.logit_metrics)
        except (TypeError, ValueError) as error:
            logging.getLogger(__name__).debug("Could not score the step's outputs.", exc_info=True)
            self.error_message = f"The step returned invalid outputs. {error}"
            return
        if self.has_logits and is_first_step:
            flag_probabilities(self.losses, arguments["preds"])

    def compute_alternatives(self, arguments: dict[str, Any], options: Options) -> None:
        """Also score the mapping with the opposite `shift`, and with the inverse of its `mask`."""
        variants = []
        if self.has_logits:
            state = "already" if options.shift else "not"
            message = f"The step returned labels that are {state} shifted. Pass `shift={not options.shift}`."
            variants.append((message, arguments, not options.shift))
        if isinstance(mask := arguments.get("mask"), Tensor):
            variants.append((IGNORED_TOKENS_MESSAGE, {**arguments, "mask": mask == 0}, options.shift))
        for message, variant, shift in variants:
            with contextlib.suppress(ValueError):  # the mask shapes may be valid only for the configured `shift`
                self.alternatives[message] = DeferredLosses(variant, options.ignore_index, shift)

    def register_nodes(self, arguments: dict[str, Any], tracer: Tracer) -> None:
        """Store the nodes of the returned tensors, any of which may derive from the batch."""
        tensors = [arguments.get(key) for key in ("target", "mask", "attention_mask", "nll")]
        self.nodes = [tracer.get_or_create_node(tensor) for tensor in tensors if isinstance(tensor, Tensor)]

    def get_tensor_containers(self) -> list[TensorContainer]:
        if self.error_message is not None:
            return []
        return [self.losses.tensors, self.logit_samples, *(losses.tensors for losses in self.alternatives.values())]

    # On the host

    def load_batch(self) -> tuple[TokenBatch, BoolArray | None]:
        """Return a batch of all positions and the mask of scored ones. For `mean_nll`, return the sum and None."""
        if self.error_message is not None:
            raise UnsupportedStepError(self.error_message)
        samples = self.logit_samples
        if samples and not torch.allclose(samples[0], samples[1], rtol=0, atol=0, equal_nan=True):
            raise UnsupportedStepError(
                "The step returned logits that a kernel has overwritten in place. Remove `logits` from its outputs."
            )
        batch, scored = load_token_batch(self.losses)
        if not self.is_explicit:
            batch.num_classes = self.losses.num_classes
        return batch, scored

    def load_scored_tokens(self, sub_batch: SubBatch, loss: list[Tensor | float]) -> TokenBatch | None:
        batch, scored = self.load_batch()
        if is_skipped_for_nonfinite_loss(batch, scored, loss):
            return None
        batch.sampler_infos = [sub_batch.finalize_sampler_info()]
        return batch if scored is None else batch.select_tokens(scored)

    def resolve_provenance(self, resolver: ProvenanceResolver, ids: IntArray | None, scored: BoolArray) -> Provenance:
        shape = self.losses.tensors["nll"].shape
        provenances = [_align_with_nll(provenance, shape) for provenance in resolver.resolve_provenances(self.nodes)]
        for provenance in provenances:
            if all(origin.path is not None for origin in provenance.origins):
                return provenance
        if ids is not None and (match := _find_by_value(resolver, ids.reshape(shape), scored.reshape(shape))):
            return match
        with_rows = (provenance for provenance in provenances if min(provenance.origins).sample_axis is not None)
        return next(with_rows, provenances[0])

    def apply_left_padding(self, locator: TokenLocator) -> None:
        """Make positions start at the first token that the returned `attention_mask` does not mask."""
        attention_mask = self.losses.tensors.get("attention_mask")
        for origin in locator.paddings:
            if attention_mask is not None and attention_mask.shape == origin.shape:
                mask = reshape_to_rows(attention_mask, origin)
                locator.paddings[origin] = Padding(mask != 0, labels=mask)


def is_skipped_for_nonfinite_loss(batch: TokenBatch, scored: BoolArray | None, loss: list[Tensor | float]) -> bool:
    """Return whether the step returned non-finite token losses, and replaced its `loss` with 0 to skip the batch."""
    return bool(loss and loss[0] == 0) and not np.isfinite(batch.nll if scored is None else batch.nll[scored]).all()


def _align_with_nll(provenance: Provenance, shape: torch.Size) -> Provenance:
    """Slice the index tensor to `shape`: soft targets have an extra axis, and `shift` drops the first position."""
    index_tensor = provenance.index_tensor
    if index_tensor.ndim > len(shape):
        index_tensor = index_tensor[..., 0]
    return provenance._replace(index_tensor=index_tensor if index_tensor.shape == shape else index_tensor[..., 1:])


def _find_by_value(resolver: ProvenanceResolver, ids: IntArray, scored: BoolArray) -> Provenance | None:
    """Return the provenance of untraced targets by comparing their values with slices of the batch tensors."""
    for node, (sub_batch_index, path) in resolver.batch_nodes.items():
        tensor = resolver.sub_batches[sub_batch_index].tensors.get(path)
        if tensor is None or node.kind != IDS or ids.ndim != 2 or tensor.shape[:-1] != ids.shape[:-1]:
            continue
        for shift in (0, 1):
            # Shifted labels may have been padded back to their original length.
            pad = (-shift, ids.shape[1] - tensor.shape[1] + shift)
            if pad[1] in (0, shift) and (F.pad(tensor.long(), pad).numpy() == ids)[scored].all():
                provenance = resolver.register_origin(node)
                return provenance._replace(index_tensor=F.pad(provenance.index_tensor, pad))
    return None
