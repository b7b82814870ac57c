"""Sharded models and sharded logits: FSDP, tensor parallelism and DTensors."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from ppl_metrics import CrossEntropy, Perplexity, PerplexityMeter, UnsupportedStepError, functional
from tests.support.helpers import approx
from tests.support.launching import on_ranks
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    compute_non_token_loss,
    make_loader,
    make_logit_table,
    make_tokens,
    return_logits,
)
from tests.support.parallel import make_parallel_trainer, run_parallel_validation


@on_ranks(2)
def test_perplexity_with_dtensor_logits(world_size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    x, y = make_tokens(4)
    logits = distribute_tensor(make_logit_table()[x], init_device_mesh("cpu", (world_size,)), [Shard(2)])
    for metric in (Perplexity(), functional.perplexity):
        assert metric(logits, y).item() == approx(compute_expected_metrics("", x, y)["_ppl"])


class ShardedBigram(Bigram):
    """A bigram model whose logit table is a linear layer, sharded along the vocabulary dimension."""

    def __init__(self, step):
        super().__init__(step)
        self.table = nn.Linear(11, 11, bias=False)
        self.table.weight.data = make_logit_table().T.contiguous()

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        if self.device_mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.table, self.device_mesh["tensor_parallel"], ColwiseParallel(use_local_output=False))
        if self.device_mesh["data_parallel"].size() > 1:
            fully_shard(self.table, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.table(F.one_hot(x, 11).float())


@on_ranks(4)
def test_callback_with_fsdp2_and_tensor_parallelism(world_size):
    from torch.distributed.tensor.parallel import loss_parallel

    data = make_tokens(11)
    for tensor_parallel in (1, 2):
        for step in (compute_mean_loss, return_logits):
            strategy = ModelParallelStrategy(
                world_size // tensor_parallel, tensor_parallel, process_group_backend="gloo"
            )
            trainer = make_parallel_trainer(strategy=strategy, inference_mode=False)
            with loss_parallel() if tensor_parallel > 1 else contextlib.nullcontext():
                trainer.fit(ShardedBigram(step), make_loader(*data), make_loader(*data))
            assert_logged(trainer, compute_expected_metrics("train", *data), compute_expected_metrics("val", *data))


@on_ranks(4)
def test_sharded_logits_are_scored_without_gathering(world_size):
    """A vocabulary of 11 and a batch of 5 produce uneven shards. A vocabulary of 2 produces empty shards."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh_1d = init_device_mesh("cpu", (world_size,))
    layouts = [(mesh_1d, [Shard(dim)]) for dim in (2, 1, 0)] + [(mesh_1d, [Replicate()])]
    if world_size == 4:
        layouts += [(init_device_mesh("cpu", (2, 2)), [Shard(dim), Shard(2)]) for dim in (0, 2)]
    gathered_sizes, original_full_tensor = [], DTensor.full_tensor
    for (mesh, placements), vocab_size, shift in itertools.product(layouts, (2, 11, 4099), (False, True)):
        generator = torch.Generator().manual_seed(vocab_size)
        full_logits = 4 * torch.randn(5, 7, vocab_size, generator=generator)
        target = torch.randint(vocab_size, (5, 7), generator=generator)
        target[0, 3:] = -100
        logits = distribute_tensor(full_logits.clone().requires_grad_(), mesh, placements)
        meter = PerplexityMeter(accuracy=True, entropy=True, shift=shift)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                DTensor,
                "full_tensor",
                lambda dtensor: gathered_sizes.append(dtensor.numel()) or original_full_tensor(dtensor),
            )
            meter.update(logits, target)
            metric_value = CrossEntropy(shift=shift)(logits, target)
            loss = functional.cross_entropy(logits, target, shift=shift)
            loss.backward()

        reference_logits = full_logits.double().requires_grad_()
        rows, ids = (reference_logits[:, :-1], target[:, 1:]) if shift else (reference_logits, target)
        rows, ids = rows[ids != -100], ids[ids != -100]
        (expected_ce := F.cross_entropy(rows, ids)).backward()
        entropy = torch.special.entr(rows.softmax(-1)).sum(-1).mean()
        expected_metrics = {
            "ce": expected_ce,
            "tokens": len(ids),
            "accuracy": (rows.argmax(-1) == ids).double().mean(),
            "entropy": entropy,
        }
        assert_logged(
            meter.compute(), {key: float(torch.as_tensor(value).detach()) for key, value in expected_metrics.items()}
        )
        assert [metric_value.item(), loss.item()] == approx([expected_ce.item()] * 2)
        torch.testing.assert_close(logits.grad.full_tensor().double(), reference_logits.grad, rtol=1e-4, atol=1e-7)
    assert max(gathered_sizes) <= 5 * 7 * 8 * world_size


@on_ranks(2)
def test_sharded_vocabulary_memory_overhead_is_below_ten_percent(world_size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    generator = torch.Generator().manual_seed(0)
    full_logits, target = (
        torch.randn(256, 20_001, generator=generator),
        torch.randint(20_001, (256,), generator=generator),
    )
    logits = distribute_tensor(full_logits.requires_grad_(), init_device_mesh("cpu", (world_size,)), [Shard(1)])
    meter, peaks = PerplexityMeter(accuracy=True, entropy=True), []
    for context in (meter.watch(target), meter.watch(target), contextlib.nullcontext()):
        logits.grad = None
        with torch.profiler.profile(profile_memory=True) as profile, loss_parallel(), context:
            F.cross_entropy(logits, target).backward()
        memory_events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        memory_events.sort(key=lambda event: event.start_ns())
        peaks.append(max(itertools.accumulate(event.nbytes() for event in memory_events)))
    assert full_logits.nbytes / world_size < peaks[1] < 1.1 * peaks[2]
    assert meter.compute()["ce"].item() == approx(F.cross_entropy(full_logits.double(), target).item())


@on_ranks(2)
def test_compiled_step_with_sharded_vocabulary(world_size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    x, y = (tensor.flatten() for tensor in make_tokens(4))
    logits = distribute_tensor(
        make_logit_table()[x].requires_grad_(), init_device_mesh("cpu", (world_size,)), [Shard(1)]
    )
    step, meter = (
        torch.compile(lambda logits, y: F.cross_entropy(2 * logits / 2, y), backend="aot_eager"),
        PerplexityMeter(),
    )
    with loss_parallel():
        untraced_loss = step(logits, y)
        with meter.watch(y):
            assert step(logits, y).full_tensor() == untraced_loss.full_tensor()
    assert_logged(
        {f"val_{key}": value for key, value in meter.compute().items()}, compute_expected_metrics("val", x, y)
    )


class CPUFSDPStrategy(FSDPStrategy):
    """Run FSDP on the CPU. Lightning's strategy passes it a CUDA device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class DistilledBigram(Bigram):
    """The only loss call is on the frozen teacher's logits, unless `step` adds one for the student."""

    def __init__(self, step):
        super().__init__(step)
        self.teacher = nn.Embedding(11, 11).requires_grad_(False)

    def validation_step(self, batch, batch_idx):
        return 0 * F.cross_entropy(self.teacher(batch[0]).mT, batch[1]) + self.step(self, *batch)

    training_step = validation_step


@on_ranks(2)
def test_fsdp_excludes_frozen_teacher_loss(world_size):
    data = make_tokens(4 * world_size + 1)
    trainer = make_parallel_trainer(strategy=CPUFSDPStrategy(process_group_backend="gloo"), num_sanity_val_steps=2)
    trainer.fit(DistilledBigram(compute_mean_loss), make_loader(*data), make_loader(*data))
    assert_logged(trainer, compute_expected_metrics("train", *data), compute_expected_metrics("val", *data))
    assert run_parallel_validation(
        DistilledBigram(compute_mean_loss), make_loader(*data), strategy=CPUFSDPStrategy(process_group_backend="gloo")
    ) == approx(compute_expected_metrics("val", *data))
    with pytest.raises(UnsupportedStepError, match="not come from a module that is being trained"):
        run_parallel_validation(
            DistilledBigram(compute_non_token_loss),
            make_loader(*data),
            strategy=CPUFSDPStrategy(process_group_backend="gloo"),
        )
