"""The checkpoint rendezvous and the collectives, with ranks that are simulated in one process."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ppl_metrics.aggregation.distributed import CheckpointRendezvous, RankGroup
from ppl_metrics.aggregation.totals import Totals
from tests.distributed.timeouts import use_timeouts


def save_on_new_process(store, rank, batch_count):
    rendezvous = CheckpointRendezvous("meter")
    rendezvous.name = "meter 1"
    ranks = RankGroup(rank, 2, SimpleNamespace(get_group_store=lambda: store))
    with use_timeouts(short=0):
        totals, is_complete = rendezvous.gather_states(
            batch_count, lambda counts: Totals(counts={"batches": sum(counts)}), ranks
        )
    return totals.counts["batches"], is_complete


def test_rendezvous_ignores_states_from_before_elastic_restart(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    assert save_on_new_process(store, 1, 1000) == (1000, False)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert save_on_new_process(store, 0, 10) == (10, False)
    assert save_on_new_process(store, 1, 11) == (21, True)


@pytest.mark.parametrize(("bound_device", "expected_index"), [(torch.device("cuda", 3), 3), (None, 0)])
def test_object_collectives_run_on_device_of_group(bound_device, expected_index, monkeypatch):
    current_index, collective_indices = 0, []

    def exchange_device(index):
        nonlocal current_index
        previous_index, current_index = current_index, index
        return previous_index

    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, name, exchange_device)
    for name in ("all_gather_object", "recv_object_list", "send_object_list", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, lambda *args, **kwargs: collective_indices.append(current_index))

    ranks = RankGroup(1, 4, SimpleNamespace(bound_device_id=bound_device))
    ranks.all_gather(None)
    ranks.all_reduce(Totals())
    assert (collective_indices, current_index) == ([expected_index] * 4, 0)
