"""Ranks that process the same samples (replicas), or shards of the same sequences."""

import itertools
import os
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ppl_metrics import PerplexityCallback, PerplexityMeter
from tests.support.helpers import approx, capture_warnings
from tests.support.launching import on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    make_loader,
    make_tokens,
    make_trainer,
    return_logits,
    return_mean_nll,
)
from tests.support.parallel import (
    get_world_size,
    make_callback_with_all_options,
    make_parallel_trainer,
    run_parallel_validation,
)


class MeshBigram(Bigram):
    def configure_model(self):
        pass

    @property
    def tensor_parallel_rank(self):
        return self.device_mesh["tensor_parallel"].get_local_rank()


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return zip(*self.data, strict=True)


def make_mesh_trainer(*callbacks, **options):
    """Use a tensor-parallel size of 2. With four ranks, the data-parallel size is also 2."""
    strategy = ModelParallelStrategy(get_world_size() // 2, 2, process_group_backend="gloo")
    return make_parallel_trainer(*callbacks, strategy=strategy, inference_mode=False, **options)


def make_sequence_sharded_step(step):
    return lambda module, x, y: step(
        module, *(tensor.chunk(2, 1)[module.tensor_parallel_rank].contiguous() for tensor in (x, y))
    )


def compute_summed_loss(module, x, y):
    return F.cross_entropy(module(x).mT, y, reduction="sum")


def return_token_nll(module, x, y):
    nll = F.cross_entropy(module(x).mT, y, reduction="none")
    return {"loss": nll.sum(), "nll": nll, "mask": y != -100}


def make_context_parallel_step(keep_shards):
    def step(module, x, y):
        from torch.distributed.tensor.experimental import context_parallel

        mesh, unrestored_buffers = module.device_mesh["tensor_parallel"], {x, y} if keep_shards else set()
        with context_parallel(mesh, buffers=[x, y], buffer_seq_dims=[1, 1], no_restore_buffers=unrestored_buffers):
            return compute_summed_loss(module, x.clone(), y.clone())  # Backward runs after the buffers are restored.

    return step


@on_ranks(2)
def test_replicas_count_once_and_sequence_shards_are_summed(world_size):
    data = make_tokens(12, length=8)
    local_stream = Stream([tensor[dist.get_rank() // 2 :: world_size // 2] for tensor in data])
    replicated_steps = [compute_summed_loss, return_token_nll, return_mean_nll, return_logits]
    sharded_steps = [
        *map(make_sequence_sharded_step, replicated_steps),
        make_context_parallel_step(False),
        make_context_parallel_step(True),
    ]
    for step, loader in itertools.product(
        replicated_steps + sharded_steps, (make_loader(*data, batch_size=3), DataLoader(local_stream, 3))
    ):
        trainer = make_mesh_trainer(log_every_n_steps=2)
        _, messages = capture_warnings(trainer.fit, MeshBigram(step), loader, loader)
        assert_logged(trainer, compute_expected_metrics("train", *data), compute_expected_metrics("val", *data))
        assert not messages


@on_ranks(4)
def test_duplicate_sample_is_dropped_from_sequence_shards(world_size):
    data = make_tokens(11, length=8)
    for step in (
        make_sequence_sharded_step(compute_summed_loss),
        make_context_parallel_step(False),
        make_context_parallel_step(True),
    ):
        (logged,) = make_mesh_trainer().validate(MeshBigram(step), make_loader(*data), verbose=False)
        assert logged == approx(compute_expected_metrics("val", *data))


@on_ranks(4)
def test_replicas_with_different_dropout_count_once(world_size):
    data = make_tokens(12)
    torch.manual_seed(dist.get_rank())
    module = MeshBigram(lambda m, x, y: F.cross_entropy(F.dropout(m(x)).mT, y))
    local_stream = Stream([tensor[dist.get_rank() // 2 :: world_size // 2] for tensor in data])
    for loader in (make_loader(*data), DataLoader(local_stream, 3)):
        assert make_mesh_trainer().validate(module, loader, verbose=False)[0]["val_tokens"] == (data[1] != -100).sum()


@on_ranks(4)
def test_sequence_shards_disable_per_sequence_metrics(world_size):
    data = (*make_tokens(12, length=8), torch.arange(12) % 2)
    for step in (make_sequence_sharded_step(compute_summed_loss), make_context_parallel_step(True)):
        callback = PerplexityCallback(interval=0.9, worst=2, by_position=True, sequences_dir="split", group_by=2)
        (logged,), messages = capture_warnings(
            make_mesh_trainer(callback).validate, MeshBigram(step), make_loader(*data), verbose=False
        )
        expected = compute_expected_metrics("val", *data[:2])
        for group in (0, 1):
            expected |= compute_expected_metrics("val", *(tensor[group::2] for tensor in data[:2]), f"/{group}")
        expected["val_ppl_macro"] = statistics.geometric_mean([expected["val_ppl/0"], expected["val_ppl/1"]])
        assert logged == approx(expected)
        assert (callback.worst("val"), os.path.exists("split")) == ([], False)
        assert ["shards of the same samples" in message for message in messages] == [True] * (dist.get_rank() == 0)


@on_ranks(2)
def test_unsharded_stream_counts_once(world_size):
    loader = DataLoader(Stream((*make_tokens(9), torch.arange(9) % 3)), 4)
    callbacks = make_callback_with_all_options(), make_callback_with_all_options()
    single_process = make_trainer(callbacks[0]).validate(Bigram(), loader, verbose=False)[0]
    assert capture_warnings(run_parallel_validation, Bigram(), loader, callbacks[1]) == (approx(single_process), [])
    assert [sequence.target for sequence in callbacks[1].worst("val")] == [
        sequence.target for sequence in callbacks[0].worst("val")
    ]


@on_ranks(2)
def test_ranks_that_resemble_replicas_are_summed(world_size):
    shards = [make_tokens(4, seed=rank) for rank in range(world_size)]
    local_shard = shards[dist.get_rank()]
    loader = make_loader(*local_shard, sampler=DistributedSampler(local_shard[0], num_replicas=1, rank=0))
    assert run_parallel_validation(Bigram(), loader) == approx(
        compute_expected_metrics("val", *map(torch.cat, zip(*shards, strict=True)))
    )

    same_targets_meter, same_mean_meter = PerplexityMeter(), PerplexityMeter()
    batch = torch.full((2, 3, 11), float(dist.get_rank())) * torch.arange(11), torch.zeros(2, 3).long()
    with same_targets_meter.watch(batch):
        F.cross_entropy(batch[0].mT, batch[1])
    same_mean_meter.update(mean_nll=2.0, tokens=6)
    assert same_targets_meter.compute()["tokens"] == same_mean_meter.compute()["tokens"] == 6 * world_size
