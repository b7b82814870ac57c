"""The callback under DDP: arbitrary data splits, uneven batch counts, and all options."""

import random
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader, DistributedSampler

from ppl_metrics import PerplexityCallback, SlidingWindows, compare
from tests.support.helpers import approx
from tests.support.launching import on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
    return_flat_time_major,
    return_logits,
)
from tests.support.parallel import (
    compute_time_major_loss,
    get_indices_by_rank,
    get_world_size,
    make_callback_with_all_options,
    make_parallel_trainer,
    run_parallel_validation,
)


def return_flat_nll(module, x, y):
    nll = F.cross_entropy(module(x).flatten(0, 1), y.flatten(), reduction="none")
    return {"loss": nll.mean(), "nll": nll, "mask": y.flatten() != -100}


def return_flat_logits_without_loss_call(module, x, y):
    logits = module(x).flatten(0, 1)
    return {"loss": logits.sum(), "logits": logits, "target": y.flatten()}


@on_ranks(4)
def test_callback_with_random_data_splits(world_size):
    """All ranks use the same seed. The cases include square batches and datasets with fewer samples than ranks."""
    rng = random.Random(world_size)
    for step in [
        compute_mean_loss,
        return_logits,
        compute_time_major_loss,
        return_flat_time_major,
        return_flat_nll,
        return_flat_logits_without_loss_call,
    ] * 2:
        data = make_tokens(rng.choice([1, 2, 5, 7, 11, 23]), length=rng.choice([1, 2, 3, 6]), seed=rng.randrange(99))
        trainer = make_parallel_trainer(max_epochs=2, log_every_n_steps=2)
        loaders = [make_loader(*data, batch_size=rng.randint(1, 6), shuffle=shuffle) for shuffle in (True, False)]
        trainer.fit(Bigram(step), *loaders)
        assert_logged(trainer, compute_expected_metrics("train", *data), compute_expected_metrics("val", *data))


@on_ranks(2)
def test_callback_with_sliding_windows(world_size):
    text = torch.randint(11, (101,), generator=torch.Generator().manual_seed(0))
    (logged,) = make_parallel_trainer().test(Bigram(), DataLoader(SlidingWindows(text, 16, 7), 3), verbose=False)
    assert logged == approx(compute_expected_metrics("test", text[:-1], text[1:]))


@on_ranks(4)
def test_callback_with_explicit_sampler_drop_last_and_batch_limit(world_size):
    data = make_tokens(23)
    for sampler_drop_last, loader_drop_last, batch_limit in [
        (False, False, 99),
        (True, False, 99),
        (False, True, 99),
        (False, False, 1),
    ]:
        options = {"shuffle": True, "seed": 3, "drop_last": sampler_drop_last}
        sampler = DistributedSampler(data[0], world_size, dist.get_rank(), **options)
        sample_count = min(len(sampler) // 5 * 5 if loader_drop_last else len(sampler), 5 * batch_limit)
        evaluated_indices = sorted(
            {index for indices in get_indices_by_rank(data, **options) for index in indices[:sample_count]}
        )
        logged = run_parallel_validation(
            Bigram(),
            make_loader(*data, batch_size=5, sampler=sampler, drop_last=loader_drop_last),
            limit_val_batches=batch_limit,
        )
        assert logged == approx(compute_expected_metrics("val", *(tensor[evaluated_indices] for tensor in data)))


@on_ranks(4)
def test_callback_with_uneven_batch_counts(world_size):
    """Rank r has r + 1 batches and a distinct group label. All targets on rank 0 are ignored."""
    shards = [make_tokens(2 * rank + 2, seed=rank) for rank in range(world_size)]
    shards[0][1].fill_(-100)
    local_shard = shards[dist.get_rank()]
    loader = make_loader(*local_shard, torch.full((len(local_shard[0]),), dist.get_rank()), batch_size=2)
    logged = run_parallel_validation(Bigram(), loader, PerplexityCallback(group_by=2), use_distributed_sampler=False)
    expected = compute_expected_metrics("val", *map(torch.cat, zip(*shards, strict=True)))
    for rank in range(1, world_size):
        expected |= compute_expected_metrics("val", *shards[rank], f"/{rank}")
    expected["val_ppl_macro"] = statistics.geometric_mean(expected[f"val_ppl/{rank}"] for rank in range(1, world_size))
    assert logged == approx(expected)


@on_ranks(2)
def test_callback_with_empty_loader_on_one_rank(world_size):
    data, module = make_tokens(5), Bigram()
    module.allow_zero_length_dataloader_with_multiple_devices = True
    loader = make_loader(*(tensor[: 5 * (dist.get_rank() == 1)] for tensor in data))
    trainer = make_parallel_trainer(use_distributed_sampler=False, num_sanity_val_steps=0)
    trainer.validate(module, loader, verbose=False)
    assert_logged(trainer, compute_expected_metrics("val", *data))
    trainer.fit(module, make_loader(*data), loader)
    assert_logged(trainer, compute_expected_metrics("val", *data))


@on_ranks(4)
def test_callback_with_all_options_matches_single_process(world_size):
    loaders = {
        name: make_loader(*make_tokens(size, seed=size), torch.arange(size) % 3) for name, size in (("a", 13), ("b", 5))
    }
    single_process = make_trainer(make_callback_with_all_options()).validate(Bigram(), loaders, verbose=False)[0]
    assert len(single_process) == 6 * 8 + 4
    assert run_parallel_validation(
        Bigram(compute_time_major_loss), loaders, make_callback_with_all_options()
    ) == approx(single_process)


def count_collectives_per_batch(callback):
    """Count c10d calls rather than gloo events, which the profiler occasionally misses."""
    data, counts, profiles = (*make_tokens(8 * get_world_size()), torch.arange(8 * get_world_size())), [], []

    def start_profiler(*_):
        profiles.append(torch.profiler.profile().__enter__())

    def stop_profiler(*_):
        profiles[-1].__exit__(None, None, None)
        counts.append(sum(event.name.startswith("c10d::") for event in profiles[-1].events()))

    counter = LambdaCallback(
        on_train_batch_start=start_profiler,
        on_train_batch_end=stop_profiler,
        on_validation_batch_start=start_profiler,
        on_validation_batch_end=stop_profiler,
    )
    trainer = make_parallel_trainer(callback, counter, log_every_n_steps=4, num_sanity_val_steps=0)
    trainer.fit(Bigram(), make_loader(*data, batch_size=1), make_loader(*data, batch_size=1))
    return torch.tensor(counts)


@on_ranks(2)
def test_collectives_run_only_on_first_and_logging_steps(world_size):
    added = count_collectives_per_batch(make_callback_with_all_options()) - count_collectives_per_batch(
        LambdaCallback()
    )
    assert added.nonzero().flatten().tolist() == [0, 3, 7]


@on_ranks(4)
def test_worst_sequences_and_sequence_files_cover_all_ranks(world_size):
    data, callbacks = (
        make_tokens(13),
        [PerplexityCallback(worst=4, sequences_dir=f"files{suffix}") for suffix in (dist.get_rank(), "")],
    )
    make_trainer(callbacks[0]).validate(Bigram(), make_loader(*data), verbose=False)
    run_parallel_validation(Bigram(), make_loader(*data, batch_size=2), callbacks[1])
    single_process, multi_process = ([sequence.nll for sequence in callback.worst("val")] for callback in callbacks)
    assert multi_process == approx(single_process)
    if dist.get_rank() == 0:
        assert compare("files0/val-step=0.jsonl", "files/val-step=0.jsonl")[:4] == approx((1, 1, 1, 13))


@on_ranks(2)
def test_callback_added_between_fits_reduces_across_ranks(world_size):
    data, trainer, module = make_tokens(4 * world_size), make_parallel_trainer(LambdaCallback()), Bigram()
    trainer.fit(module, make_loader(*data))
    trainer.callbacks.append(PerplexityCallback())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, make_loader(*data))
    assert_logged(trainer, compute_expected_metrics("train", *data))


@on_ranks(2)
def test_callback_with_very_long_group_name(world_size):
    name = random.Random(0).randbytes(400_000).hex()
    logged = run_parallel_validation(
        Bigram(), make_loader(*make_tokens(9)), PerplexityCallback(group_by=lambda batch: name)
    )
    assert_logged(logged, compute_expected_metrics("val", *make_tokens(9), f"/{name}"))


@on_ranks(2, last=True)
def test_single_process_trainer_on_rank_zero_after_ddp(world_size):
    """Must run last: rank 0 creates one more meter than the other ranks, so their meter counters no longer match."""
    if dist.get_rank() == 0:
        assert make_trainer().test(Bigram(), make_loader(*make_tokens(5)), verbose=False) == [
            approx(compute_expected_metrics("test", *make_tokens(5)))
        ]
