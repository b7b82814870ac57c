"""`PerplexityMeter` on multiple ranks: reduction, and `state_dict` calls that only some ranks make."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist

from ppl_metrics import PerplexityMeter
from tests.distributed.timeouts import use_timeouts
from tests.support.helpers import approx, capture_warnings
from tests.support.launching import on_ranks
from tests.support.models import Bigram, compute_mean_loss, make_loader, make_logit_table, make_tokens


@on_ranks(2)
def test_meter_save_and_load_with_fabric(world_size):
    from lightning_fabric import Fabric

    data, fabric = make_tokens(6 * world_size - 1), Fabric(accelerator="cpu", devices=world_size, strategy="ddp")
    fabric.launch()
    model, loader, meter = (
        Bigram(),
        fabric.setup_dataloaders(make_loader(*data, batch_size=2)),
        PerplexityMeter(interval=0.9),
    )
    for index, batch in enumerate(loader):
        with meter.watch(batch, loader, index):
            compute_mean_loss(model, *batch)
        if index == 1:
            fabric.save("fabric.ckpt", {"meter": meter})
            fabric.load("fabric.ckpt", {"meter": (meter := PerplexityMeter(interval=0.9))})
    reference_meter = PerplexityMeter(interval=0.9, sync_on_compute=False)
    reference_meter.update(make_logit_table()[data[0]], data[1])
    assert {key: value.item() for key, value in meter.compute().items()} == approx(
        {key: value.item() for key, value in reference_meter.compute().items()}
    )


def load_token_count(state):
    loaded = PerplexityMeter(sync_on_compute=False)
    capture_warnings(loaded.load_state_dict, state)
    return loaded.compute()["tokens"]


@on_ranks(4)
def test_meter_with_uneven_batch_counts_and_single_rank_save(world_size):
    meter, rank = PerplexityMeter(), dist.get_rank()
    for _ in range(rank):
        meter.update(nll=torch.full((1, 2), float(rank)), groups=[f"rank {rank}"])
    if rank == 0:
        with use_timeouts(short=0.2):
            assert "Not every rank" in capture_warnings(meter.state_dict)[1][0]
        meter.update(nll=torch.ones(1, 1))
    dist.barrier()
    loaded = PerplexityMeter()
    loaded.load_state_dict(meter.state_dict())
    for checked_meter in (meter, loaded, meter):
        assert (checked_meter.compute()["tokens"], checked_meter.compute()["ce/rank 1"]) == (
            world_size * (world_size - 1) + 1,
            1,
        )


@on_ranks(2)
def test_state_dict_on_late_rank_includes_other_ranks(world_size):
    for late_rank in (0, 1):
        meter, rank = PerplexityMeter(), dist.get_rank()
        meter.update(nll=torch.ones(1, 1))
        meter.compute()
        meter.update(nll=torch.ones(1, 10))
        with use_timeouts(short=0.2):
            early_state = None if rank == late_rank else capture_warnings(meter.state_dict)[0]
        dist.barrier()
        if rank == late_rank:
            state, messages = capture_warnings(meter.state_dict)
            assert (load_token_count(state), messages) == (11 * world_size, [])
        else:
            assert load_token_count(early_state) >= world_size + 10
        dist.barrier()
        meter.update(nll=torch.ones(1, 100))
        assert load_token_count(meter.state_dict()) == meter.compute()["tokens"] == 111 * world_size


@on_ranks(2)
def test_meter_clones_save_independent_totals(world_size):
    base, rank = PerplexityMeter(), dist.get_rank()
    clones = base.clone(), base.clone()
    for clone, count in zip(clones, (10, 100), strict=True):
        clone.update(nll=torch.ones(1, count))
    with use_timeouts(short=0.2):
        early_states = [capture_warnings(clone.state_dict)[0] for clone in clones if rank > 0]
    dist.barrier()
    assert [load_token_count(state) % count for state, count in zip(early_states, (10, 100), strict=False)] in (
        [],
        [0, 0],
    )
    if rank == 0:
        assert [load_token_count(clone.state_dict()) for clone in clones] == [10 * world_size, 100 * world_size]


@on_ranks(4)
def test_group_reduction_does_not_gather_all_states_on_one_rank(world_size):
    meter, received = PerplexityMeter(), []
    meter.update(nll=torch.full((1000, 1), float(dist.get_rank())), groups=range(1000))
    unpickler_class = pickle.Unpickler

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "_unpickler", lambda file: received.append(file) or unpickler_class(file))
        with torch.inference_mode():
            assert meter.compute()["ce/999"] == (world_size - 1) / 2
    assert 1 <= sum(len(file.getvalue()) > 10_000 for file in received) <= 3


@on_ranks(4)
def test_state_dict_waits_for_late_rank_only_if_most_ranks_save(world_size):
    meter, rank = PerplexityMeter(), dist.get_rank()
    meter.compute()
    meter.update(nll=torch.ones(1, 1))
    with use_timeouts(short=0.1, long=30):
        start_time = time.monotonic()
        if rank < 2:
            assert "Not every rank" in capture_warnings(meter.state_dict)[1][0]
        assert time.monotonic() - start_time < 30

    meter.update(nll=torch.ones(1, 1))
    dist.barrier()
    with use_timeouts(short=1):
        time.sleep(1.5 * (rank == 3))
        assert load_token_count(meter.state_dict()) == 2 * world_size


@on_ranks(2)
def test_repeated_saves_add_no_store_keys(world_size):
    meter, store, key_counts = PerplexityMeter(), dist.group.WORLD.get_group_store(), []
    meter.compute()
    for round_index in range(4):
        meter.update(nll=torch.ones(1, 1))
        for saving_rank in range(world_size) if round_index % 2 else [dist.get_rank()]:
            if saving_rank == dist.get_rank():
                with use_timeouts(short=0.01 if round_index % 2 else 30):
                    capture_warnings(meter.state_dict)
            dist.barrier()
        meter.update(nll=torch.ones(1, 1))
        dist.barrier()
        key_counts.append(store.num_keys())
        dist.barrier()
    assert key_counts == key_counts[:1] * 4
