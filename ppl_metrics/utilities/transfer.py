"""The single asynchronous device-to-host copy of a step."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_metrics.utilities import checks
from ppl_metrics.utilities.exceptions import UnsupportedStepError

TensorContainer = dict[Any, Any] | list[Any]

DEVICES_WITH_EVENTS = ("cuda", "mps", "xpu")  # a copy from any other device is blocking
CAPTURE_MESSAGE = (
    "Expected the loss or the metric to run outside the capture of a CUDA graph, because replays of the graph would "
    "not be counted. Compute the loss after `graph.replay()`, or pass the graph's output tensors to `update`."
)

DeviceStream = tuple[torch.device, torch.Stream]
_Slot = tuple[TensorContainer, Any, Tensor]  # a tensor and its location, `container[key]`
_Destination = tuple[TensorContainer, Any, torch.dtype, torch.Size]


class HostCopy:
    """Replaces each tensor in some dicts and lists with its host copy. Read the copies only after `wait`.

    If all tensors are on the host, none is copied, so the caller must read them before they can be modified. The copy
    waits for `streams`, on which some of the tensors may have been computed.
    """

    def __init__(self, containers: Iterable[TensorContainer], streams: Iterable[DeviceStream] = ()) -> None:
        self._events: list[torch.Event] = []
        self._sources: list[Tensor] = []  # the tensors that must outlive the copy
        self._buffers: list[tuple[Tensor, list[_Destination]]] = []  # the bytes from each device, until `wait`

        slots: list[_Slot] = []
        if not _collect_slots(containers, slots):
            return
        if wait_for_streams(streams):
            # The allocator would reuse a freed tensor on the stream that created it, without waiting for the copy.
            self._sources += [tensor for _, _, tensor in slots]
        slots_by_device: dict[torch.device, list[_Slot]] = {}
        for slot in slots:
            slots_by_device.setdefault(slot[2].device, []).append(slot)
        for device, device_slots in slots_by_device.items():
            self._copy_to_host(device, device_slots)

    def is_ready(self) -> bool:
        return not self._events or all(event.query() for event in self._events)

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()
        while self._buffers:
            buffer, destinations = self._buffers.pop()
            chunks = buffer.split_with_sizes([shape.numel() * dtype.itemsize for _, _, dtype, shape in destinations])
            for (container, key, dtype, shape), chunk in zip(destinations, chunks, strict=True):
                container[key] = chunk.view(dtype) if len(shape) == 1 else chunk.view(dtype).view(shape)

    def _copy_to_host(self, device: torch.device, slots: list[_Slot]) -> None:
        device_type = device.type
        copy_stream = torch.accelerator.current_stream(device) if device_type in DEVICES_WITH_EVENTS else None

        # With the largest element size first, every tensor starts at a multiple of its own element size.
        slots.sort(key=lambda slot: -slot[2].element_size())
        packed = torch.cat([_as_bytes(tensor) for _, _, tensor in slots])
        host_buffer = packed.to("cpu", non_blocking=copy_stream is not None)
        if copy_stream is not None:
            self._events.append(copy_stream.record_event())
        if device_type == "mps":  # its asynchronous copy does not keep the source alive
            self._sources.append(packed)

        destinations = []
        for container, key, tensor in slots:
            destinations.append((container, key, tensor.dtype, tensor.shape))
            container[key] = None
        self._buffers.append((host_buffer, destinations))


def clone_host_tensors(containers: Iterable[TensorContainer]) -> None:
    """Replace the host tensors in `containers` with clones, so that they can be read after the originals change."""
    slots: list[_Slot] = []
    if not _collect_slots(containers, slots):  # otherwise `HostCopy` copies all of them
        for container, key, tensor in slots:
            container[key] = (tensor.detach() if tensor.requires_grad else tensor).clone()


def add_current_stream(streams: set[DeviceStream], values: Iterable[object]) -> None:
    """Add the current stream of the first accelerator tensor in `values`, if there is one."""
    for value in values:
        if type(value) is Tensor and not value.is_cpu:
            device = value.device
            if value.is_cuda or device.type in DEVICES_WITH_EVENTS:  # `device.type` is slow
                streams.add((device, torch.accelerator.current_stream(device)))
            return


def wait_for_streams(streams: Iterable[DeviceStream]) -> bool:
    """Order the current streams after `streams`, without blocking the host. Return whether any is a side stream."""
    has_side_stream = False
    for device, stream in streams:
        current_stream = torch.accelerator.current_stream(device)
        if stream != current_stream:
            current_stream.wait_stream(stream)
            has_side_stream = True
    return has_side_stream


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured, which records each launch and forbids waiting for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_not_capturing() -> None:
    if is_capturing():
        raise UnsupportedStepError(CAPTURE_MESSAGE)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Convert a host tensor to an array that shares its memory, unless NumPy lacks the dtype."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _collect_slots(containers: Iterable[TensorContainer], slots: list[_Slot]) -> bool:
    """Append each tensor of `containers` to `slots`, and return whether any is not on the host."""
    needs_copy = False
    for container in containers:
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if value is None or value is False:  # most fields of a record
                continue
            if isinstance(value, Tensor):
                tensor = value
                if type(value) is not Tensor:
                    tensor = container[key] = checks.as_tensor("value", value)
                slots.append((container, key, tensor))
                needs_copy = needs_copy or not tensor.is_cpu
            elif isinstance(value, list):
                needs_copy = _collect_slots([value], slots) or needs_copy
    return needs_copy


def _as_bytes(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    # A tensor of one element counts as contiguous whatever its stride, but a view as bytes needs a stride of 1.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
