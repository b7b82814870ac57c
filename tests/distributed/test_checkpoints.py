"""The callback's checkpoints contain the totals of all ranks, and can be resumed with any world size."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ppl_metrics import PerplexityCallback, PerplexityWarning
from tests.distributed.timeouts import use_timeouts
from tests.support.launching import get_qualified_name, on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
)
from tests.support.parallel import get_indices_by_rank, make_callback_with_all_options, make_parallel_trainer


@on_ranks(2)
def test_checkpoint_contains_groups_of_all_ranks(world_size):
    """Each rank has distinct group names, and no logging step has synchronized them before the checkpoint."""
    x, y = make_tokens(4 * world_size)
    for labels in (torch.arange(4 * world_size) // 4, [f"rank {index // 4}" for index in range(4 * world_size)]):
        local_samples = list(zip(x, y, labels, strict=True))[4 * dist.get_rank() :][:4]
        checkpoint_callback = ModelCheckpoint(
            "groups", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False
        )
        uninterrupted = make_parallel_trainer(
            checkpoint_callback, make_callback_with_all_options(), use_distributed_sampler=False
        )
        uninterrupted.fit(Bigram(), StatefulDataLoader(local_samples))
        resumed = make_parallel_trainer(make_callback_with_all_options(), use_distributed_sampler=False)
        resumed.fit(Bigram(), StatefulDataLoader(local_samples), ckpt_path="groups/step=2.ckpt")
        assert len(uninterrupted.callback_metrics) > 8 * world_size
        assert_logged(resumed, {key: value.item() for key, value in uninterrupted.callback_metrics.items()})


@on_ranks(2)
def test_resume_with_stateful_loader(world_size):
    data = make_tokens(6 * world_size - 1)
    checkpoint_callback = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    make_parallel_trainer(checkpoint_callback, PerplexityCallback()).fit(
        Bigram(), make_loader(*data, batch_size=2, loader_class=StatefulDataLoader)
    )
    for step in (1, 2):
        trainer = make_parallel_trainer(log_every_n_steps=3)
        trainer.fit(
            Bigram(),
            make_loader(*data, batch_size=2, loader_class=StatefulDataLoader),
            ckpt_path=f"steps/step={step}.ckpt",
        )
        assert_logged(
            trainer, compute_expected_metrics("train", *data), {"train_tokens_seen": (data[1] != -100).sum().item()}
        )


@on_ranks(2)
def test_resume_with_stateless_loader(world_size):
    """`test_resume_with_different_world_size` reuses the checkpoints that this test writes."""
    data = make_tokens(6 * world_size - 1)
    checkpoint_callback = ModelCheckpoint("stateless", "{step}", every_n_train_steps=1, save_top_k=-1)
    make_parallel_trainer(checkpoint_callback, PerplexityCallback()).fit(Bigram(), make_loader(*data, batch_size=2))
    trainer = make_parallel_trainer()
    trainer.fit(Bigram(), make_loader(*data, batch_size=2), ckpt_path="stateless/step=1.ckpt")
    indices = [index for shard in get_indices_by_rank(data, shuffle=True) for index in shard[:2] + shard[:4]]
    assert_logged(trainer, compute_expected_metrics("train", *(tensor[indices] for tensor in data)))


@pytest.mark.filterwarnings("ignore:.*resuming from a checkpoint")
def test_resume_with_different_world_size(launches):
    world_size = 2
    launch = launches.get_launch(test_resume_with_stateless_loader, world_size)
    directory = launch.directory / get_qualified_name(test_resume_with_stateless_loader)
    data = make_tokens(6 * world_size - 1)
    checkpointed_indices = [
        index for rank in range(world_size) for index in list(DistributedSampler(data[0], world_size, rank))[:4]
    ]
    trainer = make_trainer(limit_train_batches=3)
    trainer.fit(Bigram(), make_loader(*data, batch_size=2), ckpt_path=directory / "stateless" / "step=2.ckpt")
    assert_logged(
        trainer, compute_expected_metrics("train", *(tensor[[*checkpointed_indices, 0, 1]] for tensor in data))
    )


@on_ranks(2)
def test_checkpoint_includes_rank_that_is_later_than_short_timeout(world_size):
    def save_late(trainer, module, outputs, batch, index):
        if index == 2:
            time.sleep(0.6 * trainer.global_rank)
            trainer.save_checkpoint("late.ckpt")

    data = make_tokens(6)
    trainer = make_parallel_trainer(PerplexityCallback(), LambdaCallback(on_train_batch_end=save_late))
    with use_timeouts(short=0.1):
        trainer.fit(Bigram(), make_loader(*data, batch_size=1))
    state = load_callback_state("late.ckpt")
    assert (state["complete"], state["totals"]["run"]["all/"][1]) == (True, (data[1] != -100).sum())


def load_callback_state(path):
    return torch.load(path, weights_only=True)["callbacks"]["PerplexityCallback(prefix='')"]


def save_on_rank_zero(trigger, path):
    """Interrupt the fourth batch. Rank 1 only joins the barrier that ends `save_checkpoint` on rank 0."""

    def interrupt(trainer):
        if not trainer.is_global_zero:
            trainer.strategy.barrier()
            checkpoint_callback.save_on_exception = False
        elif trigger == "signal":
            previous_handler = signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(path))
            signal.raise_signal(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, previous_handler)
        elif trigger == "step":
            trainer.save_checkpoint(path)
        raise InterruptedError

    class Module(Bigram):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3 and trigger != "step":
                interrupt(self.trainer)

        def training_step(self, batch, batch_idx):
            return interrupt(self.trainer) if batch_idx == 3 else compute_mean_loss(self, *batch)

    checkpoint_callback = ModelCheckpoint(".", trigger, save_on_exception=trigger == "exception")
    trainer = make_parallel_trainer(checkpoint_callback, PerplexityCallback(), log_every_n_steps=2)
    with pytest.raises(InterruptedError):
        trainer.fit(Module(), make_loader(*make_tokens(20), batch_size=1))


@on_ranks(2)
def test_single_rank_checkpoint_includes_other_ranks_up_to_last_logging_step(world_size):
    data = make_tokens(20)
    rank_0_indices, rank_1_indices = get_indices_by_rank(data)
    saved_indices = rank_0_indices[:3] + rank_1_indices[:2]
    for trigger in ("exception", "signal", "step"):
        path, start_time = f"{trigger}.ckpt", time.monotonic()
        with use_timeouts(short=0.1, long=30):
            save_on_rank_zero(trigger, path)
        assert time.monotonic() - start_time < 30
        assert load_callback_state(path)["totals"]["train"]["all/"][1] == (data[1][saved_indices] != -100).sum()

    trainer = make_trainer()
    with pytest.warns(PerplexityWarning, match="Some ranks were absent"):
        trainer.fit(Bigram(), make_loader(*data), ckpt_path="exception.ckpt")
    assert_logged(trainer, compute_expected_metrics("train", *(tensor[[*saved_indices, *range(8)]] for tensor in data)))
