"""Minimal distributed cases, and each supported process launcher."""

import contextlib
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ppl_metrics import CrossEntropy, Perplexity
from tests.support.helpers import approx, find_free_port, kill_process, run_python, start_python, wait_for_process
from tests.support.launching import get_qualified_name, make_rank_arguments, make_torchrun_arguments, on_ranks
from tests.support.models import Bigram, assert_logged, compute_expected_metrics, make_loader, make_tokens, make_trainer
from tests.support.parallel import run_parallel_validation


@on_ranks(2, 4)
def test_callback_with_three_samples(world_size):
    module = Bigram(lambda m, p, y: F.cross_entropy(torch.stack([p, 1 - p], 1).log(), y))
    logged = run_parallel_validation(module, make_loader(torch.tensor([1 / 2, 1 / 4, 1 / 4]), torch.zeros(3).long()))
    assert_logged(logged, {"val_ppl": 32 ** (1 / 3), "val_tokens": 3})


@on_ranks(4)
def test_metric_classes_sync_across_ranks(world_size):
    rank, metric = dist.get_rank(), CrossEntropy()
    if rank < 2:
        metric.update(nll=torch.tensor([[1.0], [3.0, 3.0, 3.0]][rank]))
    assert metric.compute() == 2.5
    if rank == 0:  # If `compute` cached its result, the other ranks would skip the next collective.
        with contextlib.suppress(ValueError):
            metric(nll=torch.tensor(1.0))
        metric(mean_nll=5.0, tokens=1)
    assert metric.compute() == 3
    synced = Perplexity(dist_sync_on_step=True)
    assert synced(mean_nll=float(rank), tokens=1).item() == approx(math.exp((world_size - 1) / 2))


def fit_with_ddp_spawn_and_single_rank_ddp(world_size):
    data = make_tokens(7)
    for strategy, devices in (("ddp_spawn", world_size), ("ddp", 1)):
        os.environ["MASTER_PORT"] = str(find_free_port())
        trainer = make_trainer(strategy=strategy, devices=devices)
        trainer.fit(Bigram(), make_loader(*data), make_loader(*data))
        assert_logged(trainer, compute_expected_metrics("train", *data), compute_expected_metrics("val", *data))


def test_callback_with_ddp_spawn_and_single_rank_ddp(tmp_path):
    output = run_python(*make_rank_arguments("none", 2, tmp_path, [fit_with_ddp_spawn_and_single_rank_ddp]))
    assert f"passed {get_qualified_name(fit_with_ddp_spawn_and_single_rank_ddp)};" in output


def test_torchrun_with_two_nodes(tmp_path):
    torchrun_arguments = make_torchrun_arguments(
        "--nnodes=2", "--nproc-per-node=1", f"--master-port={find_free_port()}"
    )
    rank_arguments = make_rank_arguments(
        "none", 2, tmp_path, [test_callback_with_three_samples, test_metric_classes_sync_across_ranks]
    )
    nodes = [start_python(*torchrun_arguments, f"--node-rank={node}", *rank_arguments) for node in range(2)]
    try:
        assert all(
            f"passed {get_qualified_name(test_metric_classes_sync_across_ranks)};" in wait_for_process(node, 120)
            for node in nodes
        )
    finally:
        for node in nodes:
            kill_process(node)
