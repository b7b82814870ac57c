"""Steps that fail or are unsupported on only some ranks."""

import pytest
import torch.distributed as dist
from torch.utils.data import default_collate

from ppl_metrics import UnsupportedStepError
from ppl_metrics.aggregation import batch_totals
from tests.support.helpers import capture_warnings
from tests.support.launching import on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
)
from tests.support.parallel import get_indices_by_rank, make_parallel_trainer, run_parallel_validation


@on_ranks(2)
def test_internal_error_on_one_rank_skips_no_collective(world_size):
    """On rank 1, computing the batch totals raises an exception for every batch."""
    data = make_tokens(4 * world_size + 1)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(batch_totals, "_compute_sums", None)
        trainer = make_parallel_trainer(log_every_n_steps=1)
        loader = make_loader(*data, batch_size=2, collate_fn=lambda samples: default_collate(samples))
        capture_warnings(trainer.fit, Bigram(), loader, loader)
    rank_0_indices = [
        index for rank, indices in enumerate(get_indices_by_rank(data, shuffle=False)) for index in indices if rank != 1
    ]
    assert_logged(
        trainer,
        compute_expected_metrics("val", *(tensor[sorted(set(rank_0_indices))] for tensor in data)),
        {"val_unread_batches": 3},
    )


@on_ranks(2)
def test_ranks_agree_on_accepting_or_rejecting_step(world_size):
    data = make_tokens(4 * world_size)
    trainer = make_parallel_trainer()
    module = Bigram(lambda m, x, y: compute_mean_loss(m, x, y) if m.training or m.global_rank == 1 else None)
    _, messages = capture_warnings(trainer.fit, module, make_loader(*data), make_loader(*data))
    assert_logged(
        trainer,
        compute_expected_metrics("train", *data),
        compute_expected_metrics("val", *(tensor[1::world_size] for tensor in data)),
    )
    assert not messages
    with pytest.raises(UnsupportedStepError, match="no loss call"):
        run_parallel_validation(
            Bigram(lambda m, x, y: compute_mean_loss(m, x, y) if m.global_rank == 0 else m(x).sum()), make_loader(*data)
        )
    with pytest.raises(UnsupportedStepError, match="no loss call"):
        make_parallel_trainer().fit(Bigram(lambda m, x, y: m(x).sum()), make_loader(*data))


@on_ranks(2)
def test_skipped_and_rejected_batches_on_one_rank(world_size):
    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            irregular_losses = {1: 0 * self(batch[0]).sum(), 2: self(batch[0]).sum()} if self.global_rank == 1 else {}
            return irregular_losses[batch_idx] if batch_idx in irregular_losses else compute_mean_loss(self, *batch)

    data, trainer = make_tokens(4 * world_size), make_parallel_trainer(use_distributed_sampler=False)
    _, messages = capture_warnings(
        trainer.fit,
        Module(),
        make_loader(*(tensor.chunk(world_size)[dist.get_rank()] for tensor in data), batch_size=1),
    )
    counted_indices = [index for index in range(4 * world_size) if index not in (5, 6)]
    assert_logged(
        trainer,
        compute_expected_metrics("train", *(tensor[counted_indices] for tensor in data)),
        {"train_unread_batches": 1},
    )
    assert ["batch 2 (step 2, rank 1)" in message for message in messages] == [True] * trainer.is_global_zero
