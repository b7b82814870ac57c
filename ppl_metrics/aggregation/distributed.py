"""Communication between ranks: collectives for syncing totals, and a rendezvous for checkpoints.

A collective would hang a rank that saves a checkpoint alone, so the rendezvous uses the process group's key-value
store. Each rank publishes its local state and waits, and the last rank to arrive combines the states for all. A rank
that times out combines the states published so far, and its state stays in the store for ranks that arrive later.

The timeout is long only if there is evidence that every rank saves: the caller is one that all ranks must run, or most
ranks have arrived. After an exception or a signal it is always short, because the process may be killed soon.
"""

import inspect
import logging
import os
import pickle
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, override

import torch
import torch.distributed as dist

from ppl_metrics.aggregation.totals import Totals

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 8.0
LATE_RANK_TIMEOUT_SECONDS = 120.0

# The methods that save a checkpoint and that every rank must call.
_COLLECTIVE_SAVE_METHODS = ("Trainer.save_checkpoint", "Fabric.save", "Trainer._maybe_log_save_evaluate")
_STEP_METHODS = ("training_step", "validation_step", "test_step")

Store = Any  # a torch.distributed.Store, whose type stubs do not allow bytes

_instance_counts: Counter[str] = Counter()


@dataclass(frozen=True)
class RankGroup:
    """A process group, or a single process by default. Every rank of the group must call each collective."""

    rank: int = 0
    world_size: int = 1
    group: dist.ProcessGroup | None = None

    @staticmethod
    def from_process_group(group: dist.ProcessGroup | None) -> "RankGroup":
        group = group or dist.group.WORLD
        return RankGroup(rank=dist.get_rank(group), world_size=dist.get_world_size(group), group=group)

    def all_gather[Payload](self, payload: Payload) -> list[Payload]:
        """All-gather `payload`, which should be small because every rank receives every payload."""
        payloads = [payload] * self.world_size
        if self.world_size > 1:
            with self._use_group_device():
                dist.all_gather_object(payloads, payload, self.group)
        return payloads

    @torch.inference_mode(False)
    def all_reduce(self, totals: Totals) -> Totals:
        """All-reduce `totals` over a binary tree, so that no rank handles more than four `Totals`."""
        if self.world_size == 1:
            return totals
        # With `use_batch`, NCCL uses the group's communicator and opens no new one for each pair of ranks.
        p2p_options: dict[str, Any] = {"group": self.group, "use_batch": True}
        object_list = [totals]
        with self._use_group_device():
            for child in (2 * self.rank + 1, 2 * self.rank + 2):
                if child < self.world_size:
                    dist.recv_object_list(object_list, group_src=child, **p2p_options)
                    totals = totals.merge(object_list[0])

            object_list = [totals]
            if self.rank > 0:
                dist.send_object_list(object_list, group_dst=(self.rank - 1) // 2, **p2p_options)
            dist.broadcast_object_list(object_list, group=self.group, group_src=0)
        return object_list[0]

    def _use_group_device(self) -> torch.accelerator.device_index:
        """Select the device that the group is bound to, if any, because object collectives use the current device."""
        device = getattr(self.group, "bound_device_id", None)
        return torch.accelerator.device_index(None if device is None or device.type == "cpu" else device.index)


class CheckpointRendezvous[State]:
    """Gather one meter's local states for a checkpoint. `name` must be equal across ranks and unique per meter."""

    _last_timeout_time = -float("inf")  # shared by all meters of this process

    def __init__(self, prefix: str) -> None:
        # Until the first sync sets a shared name, names match only if the ranks create their meters in the same order.
        _instance_counts[prefix] += 1
        self.name = f"{prefix} {_instance_counts[prefix]}"
        self._has_shared_name = False
        self._generation = 0  # states of an earlier generation have since been synced or reset
        self._pending_round: tuple[Store, int] | None = None  # the store and index of an incomplete round

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Give the copy of a meter a separate rendezvous."""
        return CheckpointRendezvous, (f"{self.name}, copy",)

    def set_shared_name(self, name: str) -> None:
        """Set a name that all ranks agreed on. Later calls are ignored, so that the store's keys are reused."""
        if not self._has_shared_name:
            self.name = name
            self._has_shared_name = True
            self._generation = 0

    def gather_states(
        self, local_state: State, combine: Callable[[list[State]], Totals], ranks: RankGroup
    ) -> tuple[Totals, bool]:
        """Return the combined states and whether they include every rank, without using a collective."""
        assert ranks.group is not None
        try:
            store = ranks.group.get_group_store()
            if self._pending_round is None:
                self._pending_round = store, self._publish_state(store, local_state, combine, ranks)
            if not self._wait_for_round(store, self._pending_round[1], ranks):
                return combine(self._load_published_states(store, ranks)), False
            self._pending_round = None
            return pickle.loads(store.get(self._make_key("result"))), True
        except RuntimeError:  # The process that hosts the TCPStore has exited.
            logger.debug("The store is unreachable, so only the local state is saved.", exc_info=True)
            return combine([local_state]), False

    def invalidate_state(self, new_generation: bool = False) -> None:
        """Withdraw from the pending round, because the local state has changed since it was published."""
        self._generation += new_generation
        if self._pending_round is not None:
            store, round_index = self._pending_round
            self._pending_round = None
            try:
                self._add_to_arrival_count(store, round_index, -1)
            except RuntimeError:
                logger.debug("The store is unreachable, so the published state was not withdrawn.", exc_info=True)

    def _publish_state(
        self, store: Store, local_state: State, combine: Callable[[list[State]], Totals], ranks: RankGroup
    ) -> int:
        round_index: int = store.add(self._make_key("round"), 0)
        store.set(self._make_key(f"state/{ranks.rank}"), pickle.dumps((self._generation, local_state)))
        if self._add_to_arrival_count(store, round_index, 1) == ranks.world_size:
            payloads = store.multi_get([self._make_key(f"state/{rank}") for rank in range(ranks.world_size)])
            totals = combine([pickle.loads(payload)[1] for payload in payloads])
            store.set(self._make_key("result"), pickle.dumps(totals))
            store.delete_key(self._make_key(f"present/{round_index}"))
            store.add(self._make_key("round"), 1)
        return round_index

    def _add_to_arrival_count(self, store: Store, round_index: int, amount: int) -> int:
        key = self._make_key(f"present/{round_index}")
        arrival_count: int = store.add(key, amount)
        if arrival_count < 0 or arrival_count == amount == 0:  # the round is complete, and `add` recreated its key
            store.delete_key(key)
        return arrival_count

    def _wait_for_round(self, store: Store, round_index: int, ranks: RankGroup) -> bool:
        """Return whether the round completed in time. It polls, because `store.wait` would defer signal handlers."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        is_interrupted = sys.exception() is not None or any(map(_is_signal_handler, frames))
        is_collective = _is_collective_save(frames)

        start_time = time.monotonic()
        # Shorten the timeout so that the meters of one checkpoint do not each wait in full for the same absent rank.
        has_recent_timeout = start_time - CheckpointRendezvous._last_timeout_time < 1
        timeout_seconds = 0.5 if has_recent_timeout else TIMEOUT_SECONDS
        may_extend_timeout = not (has_recent_timeout or is_interrupted)
        while store.add(self._make_key("round"), 0) == round_index:
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds < timeout_seconds:
                time.sleep(min(0.001 + elapsed_seconds / 4, 0.25))
                continue
            arrival_count = self._add_to_arrival_count(store, round_index, 0)  # 0 if the round has just completed
            has_majority = not 0 < arrival_count <= ranks.world_size // 2
            if not (may_extend_timeout and (is_collective or has_majority)):
                CheckpointRendezvous._last_timeout_time = time.monotonic()
                return False
            timeout_seconds, may_extend_timeout = LATE_RANK_TIMEOUT_SECONDS, False
        return True

    def _load_published_states(self, store: Store, ranks: RankGroup) -> list[State]:
        keys = [self._make_key(f"state/{rank}") for rank in range(ranks.world_size)]
        payloads = [pickle.loads(store.get(key)) for key in keys if store.check([key])]
        return [local_state for generation, local_state in payloads if generation == self._generation]

    def _make_key(self, key: str) -> str:
        # torchrun keeps its store after an elastic restart. Only a shared name is unique across the attempts.
        attempt = "" if self._has_shared_name else os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
        return f"ppl_metrics/{attempt}/{self.name}/{key}"


def _is_signal_handler(frame: FrameType) -> bool:
    """Return whether the frame's caller is one of its arguments, as Python passes it to a signal handler."""
    names, variadic_name, _, values = inspect.getargvalues(frame)
    variadic_arguments = values.get(variadic_name or "")
    arguments = [*map(values.get, names), *(variadic_arguments if isinstance(variadic_arguments, tuple) else ())]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def _is_collective_save(frames: list[FrameType]) -> bool:
    """Return whether the call stack shows that every rank saves. Inside a step, the others may be in a collective."""
    is_in_step = any(frame.f_code.co_name in _STEP_METHODS for frame in frames)
    return not is_in_step and any(frame.f_code.co_qualname in _COLLECTIVE_SAVE_METHODS for frame in frames)
