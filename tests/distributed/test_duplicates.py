"""Duplicate samples, which a distributed sampler adds to equalize the ranks, are counted once."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

from ppl_metrics import UnsupportedStepError
from tests.support.helpers import approx, capture_warnings
from tests.support.launching import on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
    return_mean_nll,
)
from tests.support.parallel import get_world_size, make_parallel_trainer, run_parallel_validation


class ReversedBatchSampler(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


@on_ranks(2)
def test_batch_with_unidentifiable_duplicate_is_rejected(world_size):
    data = make_tokens(11)
    with pytest.raises(UnsupportedStepError, match="duplicates 1 sample"):
        run_parallel_validation(Bigram(return_mean_nll), make_loader(*data))

    trainer = make_parallel_trainer()
    _, messages = capture_warnings(
        trainer.fit, Bigram(return_mean_nll), make_loader(*make_tokens(2)), make_loader(*data)
    )
    assert ["duplicates 1 sample" in message for message in messages] == [True] * trainer.is_global_zero
    counted_indices = [index for index in range(11) if index != 9]  # sample 9 shares a batch with the duplicate
    expected = compute_expected_metrics("val", *(tensor[counted_indices] for tensor in data))
    assert_logged(trainer, expected, {"val_unread_batches": 1})

    logged = run_parallel_validation(Bigram(return_mean_nll), make_loader(*data, batch_size=5))
    assert logged == approx(compute_expected_metrics("val", *data))


def make_reordered_loader(data):
    batch_sampler = ReversedBatchSampler(DistributedSampler(data[0], shuffle=False), 4, False)
    return DataLoader(TensorDataset(*data), batch_sampler=batch_sampler)


@on_ranks(2)
def test_custom_batch_sampler_with_duplicates_is_rejected(world_size):
    with pytest.raises(UnsupportedStepError, match="determine which batches"):
        run_parallel_validation(Bigram(), make_reordered_loader(make_tokens(5)))
    data = make_tokens(6)
    assert run_parallel_validation(Bigram(), make_reordered_loader(data)) == approx(
        compute_expected_metrics("val", *data)
    )

    trainer = make_parallel_trainer(log_every_n_steps=1)
    _, messages = capture_warnings(trainer.fit, Bigram(), make_reordered_loader(make_tokens(17)))
    assert ["will be omitted" in message for message in messages] == [True] * trainer.is_global_zero
    assert "train_ppl" not in trainer.callback_metrics


@on_ranks(2)
def test_custom_sampler_that_exceeds_dataset_size_warns(world_size):
    data = make_tokens(5)
    loader = make_loader(*data, sampler=[[0, 1, 2], [0, 4, 3]][dist.get_rank()])
    metrics, messages = capture_warnings(run_parallel_validation, Bigram(), loader, use_distributed_sampler=False)
    assert metrics == approx(compute_expected_metrics("val", *(tensor[[0, 0, 1, 2, 3, 4]] for tensor in data)))
    assert ["yields 1 more sample" in message for message in messages] == [True] * (dist.get_rank() == 0)


class LoaderWrapper:
    def __init__(self, loader, transform=lambda batch: batch):
        self.loader, self.transform = loader, transform

    def __iter__(self):
        return map(self.transform, self.loader)

    def __len__(self):
        return len(self.loader)


class StreamWrapper(LoaderWrapper, IterableDataset):
    pass


class FirstBatchWrapper(LoaderWrapper):
    def __iter__(self):
        return itertools.islice(self.loader, 1)

    def __len__(self):
        return 1


def wrap_in_closure(loader):
    class Wrapper:
        def __iter__(self):
            yield from loader

        def __len__(self):
            return len(loader)

    return Wrapper()


@on_ranks(2)
def test_deduplication_behind_loader_wrappers(world_size):
    data = torch.randint(11, (2, 13, 9), generator=torch.Generator().manual_seed(0)).unbind()
    loader = make_loader(*data, sampler=DistributedSampler(data[0], shuffle=False))
    for wrapper in (
        LoaderWrapper(loader),
        LoaderWrapper(LoaderWrapper(loader), lambda batch: [tensor.flip(0) for tensor in batch]),
        DataLoader(StreamWrapper(loader), batch_size=None),
        wrap_in_closure(loader),
    ):
        assert capture_warnings(run_parallel_validation, Bigram(), wrapper, use_distributed_sampler=False) == (
            approx(compute_expected_metrics("val", *data)),
            [],
        )
    with pytest.raises(UnsupportedStepError, match="determine which batches"):
        run_parallel_validation(Bigram(), FirstBatchWrapper(loader), use_distributed_sampler=False)


@on_ranks(2)
def test_deduplication_with_dataloader_iter_step(world_size):
    class Module(Bigram):
        def validation_step(self, dataloader_iter):
            batches = [batch for batch, _, _ in itertools.islice(dataloader_iter, self.batches_per_step)]
            return compute_mean_loss(self, *map(torch.cat, zip(*batches, strict=True)))

    data, module = make_tokens(4 * world_size + 1), Module()
    module.batches_per_step = 1
    assert run_parallel_validation(module, make_loader(*data, batch_size=3)) == approx(
        compute_expected_metrics("val", *data)
    )
    module.batches_per_step = 3  # The duplicate has a batch to itself but shares the step.
    with pytest.raises(UnsupportedStepError, match="duplicates 1 sample"):
        run_parallel_validation(module, make_loader(*data, batch_size=2))


def make_texts(count):
    """Return token sequences with a common prefix, like instructions that share a prompt template."""
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(30, 60, (count,), generator=generator)
    template = torch.randint(1, 200, (20,), generator=generator)
    return [torch.cat([template, torch.randint(1, 200, (length,), generator=generator)]) for length in lengths]


def sort_and_pad_samples(samples, side="right"):
    return pad_sequence(sorted(samples, key=len), batch_first=True, padding_side=side)


def pack_samples(samples):
    samples = sorted(samples, key=len)
    return {
        "ids": torch.cat(samples)[None],
        "position_ids": torch.cat([torch.arange(len(sample)) for sample in samples])[None],
    }


def compute_uniform_loss(target, **options):
    return F.cross_entropy(torch.zeros(*target.shape, 200).mT, target, **options)


class RawBatchBigram(Bigram):
    def validation_step(self, batch, batch_idx):
        return self.step(batch)


@on_ranks(4)
def test_deduplication_with_custom_collate_functions(world_size):
    data = make_texts(6 * world_size + world_size + 1)
    for collate, step in (
        (sort_and_pad_samples, lambda ids: compute_uniform_loss(ids, ignore_index=0)),
        (lambda samples: sort_and_pad_samples(samples, "left"), lambda ids: compute_uniform_loss(ids, ignore_index=0)),
        (list, lambda samples: compute_uniform_loss(sort_and_pad_samples(samples), ignore_index=0)),
        (
            lambda samples: [sample.tolist() for sample in samples],
            lambda rows: compute_uniform_loss(sort_and_pad_samples(map(torch.tensor, rows)), ignore_index=0),
        ),
        (pack_samples, lambda batch: compute_uniform_loss(batch["ids"])),
    ):
        logged, messages = capture_warnings(
            run_parallel_validation, RawBatchBigram(step), DataLoader(data, 4, collate_fn=collate)
        )
        assert (logged["val_tokens"], messages) == (sum(map(len, data)), [])


@on_ranks(2)
def test_deduplication_identifies_short_answer_by_prompt(world_size):
    def collate_last_token_labels(samples):
        ids = sort_and_pad_samples(samples, "left")
        return {"input_ids": ids, "labels": F.pad(ids[:, -1:], (ids.shape[1] - 1, 0), value=-100)}

    data = [F.pad(text, (0, 1), value=1) for text in make_texts(7 * world_size + 1)]
    module = RawBatchBigram(lambda batch: compute_uniform_loss(batch["labels"][:, 1:]))
    logged, messages = capture_warnings(
        run_parallel_validation, module, DataLoader(data, 4, collate_fn=collate_last_token_labels)
    )
    assert (logged["val_tokens"], messages) == (len(data), [])


@on_ranks(2)
def test_deduplication_keeps_sample_that_extends_another(world_size):
    data = make_texts(6 * world_size + 1)
    data[-3], data[-2] = torch.cat([data[0], data[-3]]), torch.cat([data[world_size], data[-2]])
    module = RawBatchBigram(lambda ids: compute_uniform_loss(ids, ignore_index=0))
    logged, messages = capture_warnings(
        run_parallel_validation, module, DataLoader(data, 4, collate_fn=sort_and_pad_samples)
    )
    assert (logged["val_tokens"], messages) == (sum(map(len, data)), [])


@on_ranks(2)
def test_duplicate_that_differs_from_original_is_rejected(world_size):
    data, generator = make_texts(4 * world_size + world_size + 1), torch.Generator().manual_seed(dist.get_rank())
    loader = DataLoader(data, 4, collate_fn=lambda samples: torch.randint(200, (len(samples), 9), generator=generator))
    with pytest.raises(UnsupportedStepError, match="duplicates 1 sample"):
        run_parallel_validation(RawBatchBigram(compute_uniform_loss), loader)


class DatasetFreeSampler(DistributedSampler):
    """Like transformers' `DistributedLengthGroupedSampler`, this has a custom order and no `dataset` attribute."""

    def __init__(self):
        self.rank, self.num_replicas, self.num_samples = dist.get_rank(), get_world_size(), 4

    def __iter__(self):
        return iter(range(self.rank, 4 * get_world_size(), get_world_size()))


@on_ranks(2)
def test_deduplication_with_sampler_without_dataset(world_size):
    data = make_tokens(4 * world_size)
    assert capture_warnings(run_parallel_validation, Bigram(), make_loader(*data, sampler=DatasetFreeSampler())) == (
        approx(compute_expected_metrics("val", *data)),
        [],
    )


@on_ranks(2)
def test_deduplication_when_rank_skips_first_batch(world_size):
    class Module(RawBatchBigram):
        def validation_step(self, batch, batch_idx):
            return None if (self.global_rank, batch_idx) == (world_size - 1, 0) else self.step(batch)

    data = make_texts(8 * world_size - 1)
    module = Module(lambda ids: compute_uniform_loss(ids, ignore_index=0))
    logged, messages = capture_warnings(
        run_parallel_validation, module, DataLoader(data, 4, collate_fn=sort_and_pad_samples)
    )
    assert (logged["val_tokens"], messages) == (
        sum(map(len, data)) - sum(map(len, data[world_size - 1 :: world_size][:4])),
        [],
    )
