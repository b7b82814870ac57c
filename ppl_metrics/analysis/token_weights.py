"""Compute each token's weight in the step's loss, with autograd on a replay of the trace (rule 3 in loss_selection.py).

    nll = F.cross_entropy(logits, target, reduction="none")    # the replay substitutes placeholder losses
    loss = (nll * mask).sum() / mask.sum()                     # and runs this line on the recorded copy of `mask`

With `mask = [1, 1, 0]` the gradient of `loss` is [0.5, 0.5, 0], so the first two tokens are counted. Placeholders
suffice because the loss must be linear in them. It is nonlinear if autograd saves one for the backward pass.
A detached factor, as in `nll * (-nll).exp().detach()`, is a constant weight.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ppl_metrics.data.token_batch import BoolArray
from ppl_metrics.tracing.graph import (
    CAST_OPS,
    DATA,
    IDS,
    LOSS,
    WRITE_OPS,
    DynamicFloat,
    Node,
    Operand,
    RecordedOp,
    concat_flat,
)
from ppl_metrics.tracing.loss_calls import LossCall
from ppl_metrics.utilities.exceptions import UnsupportedStepError

RETURN_LOSSES_HINT = 'Return `"nll": loss_per_token, "mask": mask` along with the loss.'

_PLACEHOLDER_NLL = 0.0625  # small enough that no sigmoid or clamp saturates
_RANKING_OPS = frozenset({"topk", "sort", "argsort", "kthvalue", "max", "min", "argmax", "argmin"})
_SUM_OPS = frozenset({"sum", "mean", "nansum", "nanmean", "cumsum"})
_SLICE_OPS = frozenset({"__getitem__", "select", "narrow"})
_FINITENESS_OPS = frozenset({"isnan", "isinf", "isfinite"})
_LINEAR_OPS_THAT_SAVE_INPUT = _FINITENESS_OPS | frozenset(
    {"masked_select", "gather", "take", "take_along_dim", "index_add", "index_add_", "nansum", "nanmean", "nan_to_num"}
)
_ADDITIVE_OPS = frozenset({"add", "add_", "sub", "sub_", "__radd__", "__rsub__", "__iadd__", "stack", "cat"})
# These are compared with an operation's name without its leading and trailing underscores.
_PRODUCT_OPS = frozenset({"mul", "rmul", "imul", "multiply"})
_SCALING_OPS = _PRODUCT_OPS | {"div", "idiv", "divide", "truediv", "itruediv", "true_divide"}
_THRESHOLD_OPS = frozenset({"relu", "clamp", "clamp_min", "clamp_max", "clip", "threshold", "sign", "round", "floor"})


class NonlinearLossError(UnsupportedStepError):
    """A rejection that `loss_call` overrides. Its message becomes the exclusion reason in the list of candidates."""

    def __init__(self, reason: str, has_mixed_signs: bool = False) -> None:
        super().__init__(reason)
        self.has_mixed_signs = has_mixed_signs


class LossGraph:
    """The operations on the results of a step's loss calls. `loss_roots` were returned or had `backward` called."""

    def __init__(self, calls: list[LossCall], loss_ops: list[list[Node]], loss_roots: list[Node | None]) -> None:
        self._calls = calls
        self._ops = loss_ops
        # Sets of calls are integer bitsets, which keeps a loop over a thousand time steps fast.
        self._call_bit = {call: 1 << index for index, call in enumerate(calls)}
        self._node_bits = {call.result: bit for call, bit in self._call_bit.items()}  # the calls that a node depends on
        self._consumed: set[Node] = set()
        self._summed: set[Node] = set()  # reduced over some tokens, such as those of a row
        self._detached: set[Node] = set()  # typically for logging
        self._constants: set[Node] = set()  # computed only from detached losses
        self._comparisons: list[Node] = []  # the results of comparing or ranking several losses
        for results in loss_ops:
            self._add_op(results)
        self.has_loss_root = bool(loss_roots)
        self._all_roots = [node for node in loss_roots if node]
        self._roots = [node for node in loss_roots if node and self._node_bits.get(node) and node.shape.numel() == 1]

    def _add_op(self, results: list[Node]) -> None:
        result = results[0]
        assert result.op is not None
        name = result.op.traits.name
        sources = self._get_loss_operands(result)
        for node in results:
            self._node_bits[node] = self._get_node_bits(sources) if node.dtype.is_floating_point else 0
        if name in _SUM_OPS or not self._summed.isdisjoint(sources):
            self._summed.update(results)

        drops_gradient = not result.has_gradient and any(source.has_gradient for source in sources)
        if drops_gradient or name in ("detach", "data") or (sources and self._constants.issuperset(sources)):
            self._constants.update(results)
        is_comparison = not result.dtype.is_floating_point and name not in _FINITENESS_OPS
        if is_comparison and sum(source.shape.numel() for source in sources) > 1:
            self._comparisons.append(result)
        if drops_gradient or (name == "detach" and result.shape.numel() > 1):
            self._detached.update(results)
        elif result.dtype.is_floating_point:
            self._consumed.update(sources)
            if self._detached.issuperset(sources):
                self._detached.update(results)

    def contributes_to_loss(self, calls: list[LossCall]) -> bool:
        return bool(self._get_node_bits(self._roots) & self._get_call_bits(calls))

    def has_untraced_terms(self, calls: list[LossCall]) -> bool:
        """Return whether the step's loss has a term that does not come from a loss call."""
        if self.has_loss_root and not self.contributes_to_loss(calls):
            return True
        nodes = _find_ancestors(self._roots) if self._roots else [results[0] for results in self._ops]
        ops = [node.op for node in nodes if node.op is not None and node.op.traits.name in _ADDITIVE_OPS]
        if not self._roots:  # an in-place addition may update a logger's running total
            ops = [op for op in ops if not op.traits.is_in_place]
        return any(operand.node is None for op in ops for operand in op.operands)

    def compute_token_mask(self, calls: list[LossCall], is_user_selected: bool) -> BoolArray:
        """Return whether each target of `calls` has a nonzero weight. `is_user_selected` allows a nonlinear loss."""
        roots = [node for node in self._roots if self._node_bits[node] & self._get_call_bits(calls)]
        other_sums = self._find_other_sums(calls, roots)
        is_only_compared = not roots and not is_user_selected and self._is_only_compared(calls, other_sums)
        roots = self._strip_scalar_ops(roots, calls)
        other_sums = self._strip_scalar_ops(other_sums, calls)
        ancestors = _find_ancestors([*roots, *other_sums])
        if any(map(self._selects_by_loss, ancestors)):
            raise UnsupportedStepError(f"The step selects tokens by their loss values. {RETURN_LOSSES_HINT}")
        self._check_compiled_sums(ancestors)

        sums = [roots] if roots else []
        sums += [[node] for node in other_sums]
        if sum(self._get_node_bits(nodes).bit_count() for nodes in sums) == self._get_node_bits(ancestors).bit_count():
            # No two sums share a call, so they are terms of one loss rather than alternatives.
            sums = [[*roots, *other_sums]]
        all_weights, is_linear = self._compute_weights(calls, sums, ancestors)
        weights = next(all_weights)
        if _has_mixed_signs(weights) and not is_user_selected:
            reason = "the loss has both positive and negative token weights, as in DPO and policy gradients"
            raise NonlinearLossError(reason, has_mixed_signs=True)
        if not is_linear and not is_user_selected:
            raise NonlinearLossError("the loss is not a weighted sum of its token losses")
        if is_only_compared:
            raise NonlinearLossError("its token losses are only compared, as in ranking the choices of a question")

        counted: BoolArray = weights != 0
        # A weight such as `relu(nll - 2).detach()` is 0 for the placeholders, whatever it was in the step.
        has_loss_weights = any(map(self._get_constant_weights, ancestors)) and any(call.scored.any() for call in calls)
        if not counted.any() and (has_loss_weights or not is_linear):
            raise UnsupportedStepError(f"The nonlinear loss has a zero gradient for every token. {RETURN_LOSSES_HINT}")
        # Each sum costs a backward pass. Stopping at the first difference keeps a running total per time step linear.
        sums_differ = any(
            (counted != (other != 0)).any() or (_has_mixed_signs(other) and not is_user_selected)
            for other in all_weights
        )
        if sums_differ or (not roots and self._may_be_logging_only(calls, ancestors, counted)):
            raise UnsupportedStepError(
                "The step reduces its token losses over different tokens, or outside torch, so it is ambiguous which "
                'sum is the loss. Return that sum, alone or as `"loss"`, or call its `backward` inside `watch`.'
            )
        return counted

    # Identification of the sums that form the loss

    def _find_other_sums(self, calls: list[LossCall], roots: list[Node]) -> list[Node]:
        """Return the final reductions of the calls that `roots` do not depend on."""
        covered_bits = self._get_node_bits(roots)
        expected_bits = self._get_call_bits(self._find_contributing_calls(calls, covered_bits))
        sinks = [node for node in self._node_bits if node not in self._consumed]
        sums = [node for node in sinks if node.shape.numel() == 1 or node in self._summed]

        other_sums: list[Node] = []
        for is_detached in (False, True):  # a detached sum is the loss only if there is no other
            missing_bits = expected_bits & ~covered_bits
            eligible = [node for node in sums if (node in self._detached) == is_detached]
            other_sums += [node for node in eligible if self._node_bits[node] & missing_bits]
            covered_bits |= self._get_node_bits(other_sums)
        if expected_bits & ~covered_bits:
            raise UnsupportedStepError(
                f"The step does not reduce its token losses, so the counted tokens are unknown. {RETURN_LOSSES_HINT}"
            )
        return other_sums

    def _find_contributing_calls(self, calls: list[LossCall], root_bits: int) -> list[LossCall]:
        """Include every used call from a root's call site, because a loop may return only its last loss."""
        if root_bits:
            call_sites = {call.call_site for call in calls if self._call_bit[call] & root_bits}
            return [call for call in calls if call.call_site in call_sites and call.result.was_used]
        if any(call.result.was_used for call in calls):
            return [call for call in calls if call.result.was_used or not call.is_reduced]
        return calls

    def _strip_scalar_ops(self, sums: list[Node], calls: list[LossCall]) -> list[Node]:
        """Skip the operations that follow each full reduction: map `exp(total / count) + other_loss` to `total`."""
        bits = self._get_call_bits(calls)
        reductions = []
        for node in sums:
            while (source := self._get_reduced_operand(node, bits)) is not None:
                node = source
            reductions.append(node)
        return list(dict.fromkeys(reductions))

    def _get_reduced_operand(self, node: Node, bits: int) -> Node | None:
        """Return the only operand of `node` that depends on the calls in `bits`, if it is already reduced."""
        sources = [source for source in self._get_loss_operands(node) if self._node_bits[source] & bits]
        if node.op is None or len(sources) != 1:
            return None
        # In a loop over time, `loss_at_t * mask[t]` is a scalar too, but the mask decides whether the call is counted.
        has_mask = any(operand.node and operand.node.kind in (DATA, IDS) for operand in node.op.operands)
        if has_mask and bits.bit_count() > 1:
            return None
        source = sources[0]
        is_function_of_row_sums = source in self._summed and node.op.traits.is_pointwise and len(node.op.operands) == 1
        return source if source.shape.numel() == 1 or is_function_of_row_sums else None

    def _is_only_compared(self, calls: list[LossCall], sums: list[Node]) -> bool:
        """Return whether the step's result compares the token losses, or compares each of their `sums`."""
        if not self._comparisons:
            return False
        bits = self._get_call_bits(calls)
        # A ranking that selects the targets of a later call is not a result.
        selections = _find_ancestors([call.target for call in self._calls])
        results = _find_ancestors(self._all_roots)
        compared: set[Node] = set()
        for node in set(self._comparisons) - selections:
            sources = self._get_loss_operands(node)
            if node in results and self._get_node_bits(sources) & bits:
                return True
            compared.update(sources)
        return compared.issuperset(sums)

    def _may_be_logging_only(self, calls: list[LossCall], ancestors: set[Node], counted: BoolArray) -> bool:
        """Return whether the step may use other tokens than those that its only traced sum covers."""
        counts_all = counted.sum() == sum(int(call.scored.sum()) for call in calls)
        bits = self._get_call_bits(calls)
        token_losses = {node for node, node_bits in self._node_bits.items() if node_bits & bits} - self._summed

        # As in `self.losses += nll.tolist()`. NumPy code may apply any mask, unless the step has applied one already.
        exported = [node for node in token_losses if node.was_exported and node.shape.numel() > 1]
        if not all(map(_is_masked, exported)):
            return True
        masks = [
            operand.values
            for node in _find_ancestors(exported) - ancestors
            for operand in (node.op.operands if node.op else [])
            if operand.values is not None
        ]
        if counts_all:
            return not all(mask.all() for mask in masks)
        # As in `nll[:, -1].mean()`.
        sliced_counts: Counter[Node] = Counter()
        for node in ancestors & token_losses:
            if node.op is not None and node.op.traits.name in _SLICE_OPS and len(node.op.operands) == 1:
                sliced_counts[self._get_loss_operands(node)[0]] += node.shape.numel()
        return any(count < source.shape.numel() for source, count in sliced_counts.items())

    # Replay

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _compute_weights(
        self, calls: list[LossCall], sums: list[list[Node]], ancestors: set[Node]
    ) -> tuple[Iterator[np.ndarray], bool]:
        """Return each sum's lazily computed gradient of shape [targets], and whether the sums are linear."""
        sizes = [call.replay_shape.numel() for call in self._calls]
        nll = torch.full((sum(sizes),), _PLACEHOLDER_NLL, dtype=torch.float32, device="cpu", requires_grad=True)
        values, nonlinear_nodes = self._replay_ops(nll.split(sizes), ancestors)
        if nonlinear_nodes:
            nonlinear_nodes -= self._find_weight_nodes([node for nodes in sums for node in nodes], ancestors)

        selected_calls = set(calls)
        target_counts = [call.ids.numel() if call in selected_calls else 0 for call in self._calls]
        # A reduced call has one weight for all its targets.
        repeats = np.repeat([count // max(1, size) for count, size in zip(target_counts, sizes, strict=True)], sizes)
        scored = concat_flat([call.scored for call in calls]).numpy()
        totals = [torch.stack([values[node].sum() for node in nodes]).sum() for nodes in sums]
        gradients = (_compute_gradient(total, nll) for total in totals)
        # An all-padding row gives 0/0.
        return (np.nan_to_num(gradient).repeat(repeats) * scored for gradient in gradients), not nonlinear_nodes

    def _get_constant_weights(self, node: Node) -> list[Node]:
        """Return the detached losses by which `node` scales losses that are not detached."""
        if node.op is None or node in self._constants or node.op.traits.name.strip("_") not in _SCALING_OPS:
            return []
        return [source for source in self._get_loss_operands(node) if source in self._constants]

    def _find_weight_nodes(self, sums: list[Node], ancestors: set[Node]) -> set[Node]:
        """Return the `ancestors` that affect `sums` only through constant weights, and so may be nonlinear."""
        weight_nodes = ancestors - _find_ancestors(sums, get_excluded=self._get_constant_weights)
        # Placeholder sums differ between rows, so a threshold on them would select arbitrary rows.
        for node in weight_nodes & self._summed:
            if node.op is not None and node.op.traits.name.strip("_") in _THRESHOLD_OPS:
                return set()
        return weight_nodes

    def _check_compiled_sums(self, ancestors: set[Node]) -> None:
        """Check that the actual losses replay to the actual sums, because `torch.compile` hides some assignments."""
        sums = [node for node in ancestors if node.op is not None and node.op.actual_sum is not None]
        actual_losses = [call.result_values for call in self._calls if call.result_values is not None]
        if not sums or len(actual_losses) < len(self._calls):
            return
        values, _ = self._replay_ops([losses.float() for losses in actual_losses], ancestors)
        for node in sums:
            assert node.op is not None and node.op.actual_sum is not None  # noqa: PT018
            if not values[node].float().isclose(node.op.actual_sum.float(), rtol=0.02, atol=1e-4, equal_nan=True):
                raise UnsupportedStepError(
                    f"Compiled code modifies the token losses in a way that cannot be traced. {RETURN_LOSSES_HINT}"
                )

    def _replay_ops(self, losses: Iterable[Tensor], nodes: set[Node]) -> tuple[dict[Node, Tensor], set[Node]]:
        """Evaluate `nodes` with `losses` as the call results. Also return those that are nonlinear."""
        values = {
            call.result: loss.reshape(call.replay_shape).clone() for call, loss in zip(self._calls, losses, strict=True)
        }
        # A write through a view modifies a tensor without being one of its ancestors.
        writes = [results[0] for results in self._ops if _writes_token_losses(results[0])]
        nodes = nodes | _find_ancestors(writes)
        nonlinear_nodes: set[Node] = set()

        def pack_tensor(tensor: Tensor) -> Tensor:
            may_be_nonlinear = op is not None and op.traits.name not in _LINEAR_OPS_THAT_SAVE_INPUT
            if tensor.requires_grad and may_be_nonlinear:
                nonlinear_nodes.update(nodes.intersection(results))
            return tensor.detach().clone()

        hooks = torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", enabled=False):
            for results in self._ops:
                op = results[0].op
                if op is None or nodes.isdisjoint(results):
                    continue
                try:
                    outputs = _run_op(op, results[0], values, self._get_constant_weights(results[0]))
                    values.update(zip(results, outputs, strict=True))
                except (KeyError, RuntimeError, IndexError, TypeError, ValueError):
                    message = f"The step applies `{op.traits.name}` to its token losses, which cannot be replayed."
                    logging.getLogger(__name__).debug(message, exc_info=True)
                    raise UnsupportedStepError(f"{message} {RETURN_LOSSES_HINT}") from None
        return values, nonlinear_nodes

    def _selects_by_loss(self, node: Node) -> bool:
        """Return whether `node` ranks or compares losses, so that placeholders would select different tokens."""
        if node.op is None:
            return False
        name = node.op.traits.name
        if name in _RANKING_OPS:
            return bool(node.shape)
        if node.dtype.is_floating_point or not self._get_loss_operands(node) or name in _FINITENESS_OPS:
            return False
        is_padding_test = name.strip("_") in ("gt", "ne") and node.op.args[1:] == [0]  # `losses > 0`
        return not is_padding_test

    def _get_loss_operands(self, node: Node) -> list[Node]:
        operands = [] if node.op is None else node.op.operands
        return [operand.node for operand in operands if operand.node is not None and self._node_bits.get(operand.node)]

    def _get_call_bits(self, calls: list[LossCall]) -> int:
        return sum(self._call_bit[call] for call in calls)

    def _get_node_bits(self, nodes: Iterable[Node]) -> int:
        bits = 0
        for node in nodes:
            bits |= self._node_bits.get(node, 0)
        return bits


def is_multiplied_by_zero(loss: Node) -> bool:
    """Return whether `loss` is a product with a scalar 0, possibly rescaled or cast afterward."""
    while (op := loss.op) is not None:
        factors = [*op.args, *(operand.values for operand in op.operands if operand.values is not None)]
        if op.traits.name.strip("_") in _PRODUCT_OPS and any(map(_is_scalar_zero, factors)):
            return True
        sources = [operand.node for operand in op.operands if operand.node is not None and operand.values is None]
        if len(sources) != 1 or op.traits.name in _ADDITIVE_OPS:
            break
        loss = sources[0]
    return False


def _compute_gradient(total: Tensor, nll: Tensor) -> np.ndarray:
    try:
        return torch.autograd.grad(total, nll, retain_graph=True)[0].numpy()
    except RuntimeError as error:
        raise UnsupportedStepError(
            f"The token weights are unknown, because the step's loss has no gradient ({error}). {RETURN_LOSSES_HINT}"
        ) from None


def _has_mixed_signs(weights: np.ndarray) -> bool:
    return bool((weights > 0).any() and (weights < 0).any())


def _is_scalar_zero(value: object) -> bool:
    if isinstance(value, DynamicFloat):
        value = value.value
    return (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)) and not value


def _run_op(op: RecordedOp, result: Node, values: dict[Node, Tensor], constants: list[Node]) -> list[Tensor]:
    """Run `op` on `values`. All floats of the replay are float32 on the CPU, so casts keep that dtype and device."""
    tensors = [_get_operand_value(operand, values) for operand in op.operands]
    for index, operand in enumerate(op.operands):
        if operand.node in constants:
            tensors[index] = tensors[index].detach()
    if op.traits.name not in CAST_OPS:
        return op.run(tensors)
    source = op.operands[0].node
    is_copy = source is None or source.dtype != result.dtype
    cast = tensors[0].to(torch.float32 if result.dtype.is_floating_point else result.dtype, copy=is_copy)
    return [cast.contiguous() if op.traits.name == "contiguous" else cast]


def _get_operand_value(operand: Operand, values: dict[Node, Tensor]) -> Tensor:
    if operand.values is not None:
        return operand.values.to(torch.float32 if operand.values.is_floating_point() else None, copy=True)
    assert operand.node is not None
    if operand.node not in values:  # a gather that was not a loss call, or a running sum from an earlier step
        return torch.ones(operand.node.shape, device="cpu")
    return values[operand.node]


def _writes_token_losses(node: Node) -> bool:
    """Return whether an in-place operation modifies token losses, rather than adding them to a running total."""
    if node.op is None or not node.op.traits.is_in_place or not node.shape:
        return False
    return node.op.operands[0].values is None or node.op.traits.name in WRITE_OPS


def _find_ancestors(nodes: list[Node], get_excluded: Callable[[Node], list[Node]] | None = None) -> set[Node]:
    """Return `nodes` and every loss node that they were computed from, but not through operands in `get_excluded`."""
    ancestors = set(nodes)
    stack = list(nodes)
    while stack:
        node = stack.pop()
        excluded = [] if get_excluded is None else get_excluded(node)
        for operand in [] if node.op is None else node.op.operands:
            source = operand.node
            if source is not None and source.kind == LOSS and source not in ancestors and source not in excluded:
                ancestors.add(source)
                stack.append(source)
    return ancestors


def _is_masked(node: Node) -> bool:
    """Return whether `node` is more than a cast, a reshape or a concatenation of the results of loss calls."""
    while node.op is not None and all(operand.values is None for operand in node.op.operands):
        source = node.op.operands[0].node
        assert source is not None
        node = source
    return node.op is not None
