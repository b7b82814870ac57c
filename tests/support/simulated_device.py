"""A simulated accelerator: meta tensors whose values are stored in backing CPU tensors.

It counts kernel launches and host synchronizations, and enforces the constraints of CUDA and MPS: no operations that
mix device and host tensors, no float64, and no valid data in a non-blocking device-to-host copy until it completes.
"""

import contextlib
import types

import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ppl_metrics.scoring import dispatch, reference
from ppl_metrics.utilities import checks, transfer

DEVICE = torch.device("meta")
aten = torch.ops.aten

NO_LAUNCH_OPS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.lift_fresh)
SYNCHRONIZING_OPS = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten.is_nonzero,
    aten._unique2,
)
CROSS_DEVICE_OPS = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._pack_padded_sequence)


def get_backing_tensor(tensor):
    if not isinstance(tensor, torch.Tensor) or not tensor.is_meta:
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(tensor.untyped_storage().values, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_simulated_device(values):
    if not isinstance(values, torch.Tensor):
        return values
    if values.storage_offset():
        values = values.clone()
    tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=DEVICE)
    tensor.untyped_storage().values = values.untyped_storage()
    return tensor


class SimulatedAccelerator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []
        self.sync_count = 0
        self.pending_copies = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        destination = kwargs.get("device")
        if not any(tensor.is_meta for tensor in tensors) and destination != DEVICE:
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # Inference mode dispatches composite operators without decomposing them.
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        packet = func.overloadpacket
        if destination is None and packet not in CROSS_DEVICE_OPS:
            assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{func} mixes devices"
        self.launches += [] if packet in NO_LAUNCH_OPS else [func]
        has_boolean_index = packet is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        self.sync_count += packet in SYNCHRONIZING_OPS or has_boolean_index

        host_kwargs = {**kwargs, "device": torch.device("cpu")} if destination else kwargs
        result = func(*tree_map(get_backing_tensor, args), **tree_map(get_backing_tensor, host_kwargs))
        if destination == torch.device("cpu"):
            return self._copy_to_host(result, kwargs.get("non_blocking")) if packet is aten._to_copy else result
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        assert all(getattr(leaf, "dtype", None) != torch.float64 for leaf in tree_leaves(result)), f"float64: {func}"
        return tree_map(to_simulated_device, result)

    def _copy_to_host(self, values, non_blocking):
        if not non_blocking:
            self.sync_count += 1
            return values
        uninitialized = torch.full_like(values, 77)
        self.pending_copies.append((uninitialized, values))
        return uninitialized

    def complete_copies(self):
        """Complete all pending device-to-host copies."""
        with _disable_current_modes(), torch.inference_mode():
            for destination, values in self.pending_copies:
                destination.copy_(values)
        self.pending_copies = []

    def record_event(self):
        copy = self.pending_copies[-1]

        def is_complete():
            return not any(pending is copy for pending in self.pending_copies)

        def wait_for_copy():
            if not is_complete():
                self.sync_count += 1
                self.complete_copies()

        return types.SimpleNamespace(query=is_complete, synchronize=wait_for_copy)

    def reduce_rows(self, logits, target, scored, logit_metrics):
        """Run the reference kernel and count it as one launch, like the Triton kernel."""
        launch_count = len(self.launches)
        if target is not None and target.is_floating_point():
            target = target.view(*scored.shape, logits.shape[-1])
        scores = reference.reduce_rows(logits.view(*scored.shape, logits.shape[-1]), target, scored, logit_metrics)
        self.launches[launch_count:] = ["reduce_rows"]
        return scores


@contextlib.contextmanager
def simulate_accelerator(monkeypatch):
    device, get_kernel, make_tensor = SimulatedAccelerator(), dispatch._get_kernel, torch.tensor

    def make_tensor_via_cpu(data, device=None, **options):
        """Replace `torch.tensor`, which creates meta tensors without passing their values to the dispatch mode."""
        return make_tensor(data, device="cpu", **options).to(device or torch.get_default_device())

    with monkeypatch.context() as patch, device:
        patch.setattr(torch, "tensor", make_tensor_via_cpu)
        patch.setattr(transfer, "DEVICES_WITH_EVENTS", ("meta",))
        patch.setattr(torch.accelerator, "current_stream", lambda _: device)
        patch.setattr(checks, "supports_float64", lambda queried_device: queried_device != DEVICE)
        patch.setattr(
            dispatch, "_get_kernel", lambda x, *args, **kwargs: device if x.is_meta else get_kernel(x, *args, **kwargs)
        )
        yield device


class SimulatedDeviceStrategy(SingleDeviceStrategy):
    def __init__(self):
        super().__init__(DEVICE)

    def setup_environment(self):
        """Skip the setup, because the CPU accelerator rejects the meta device."""

    def teardown(self):
        """Skip moving the module back to the CPU."""
