"""Losses that take a linear head whose parameters are DTensors."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from ppl_metrics import PerplexityMeter, functional
from tests.support.helpers import approx, compute_reference_ce
from tests.support.launching import on_ranks


class GatheringLoss(nn.Module):
    """An untraceable loss module that gathers the head itself."""

    def forward(self, weight, hidden, target, bias):
        with torch._C.DisableTorchFunction():
            return F.cross_entropy(F.linear(hidden, weight.full_tensor(), bias.full_tensor()), target)


@on_ranks(2)
def test_meter_with_dtensor_head(world_size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (world_size,))
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(12, 4), torch.randn(11, 4), torch.randn(11)
    target = torch.randint(11, (12,))
    expected = compute_reference_ce(F.linear(hidden.double(), weight.double(), bias.double()), target)
    weight, bias = (nn.Parameter(distribute_tensor(tensor, mesh, [Shard(0)])) for tensor in (weight, bias))
    replicated_hidden, replicated_target = (distribute_tensor(t, mesh, [Replicate()]) for t in (hidden, target))
    assert functional.linear_token_nll(hidden, weight, target, bias=bias).mean().item() == approx(expected)

    steps = [lambda: GatheringLoss()(weight, hidden, target, bias)]
    if hasattr(F, "linear_cross_entropy"):
        steps.append(lambda: F.linear_cross_entropy(replicated_hidden, weight, replicated_target, linear_bias=bias))
    # With `accuracy` on one rank only, that rank recomputes the logits while the other uses the returned mean.
    for step, accuracy in itertools.product(steps, (False, mesh.get_local_rank() == 0)):
        meter = PerplexityMeter(accuracy=accuracy, sync_on_compute=False)
        for _ in range(3):
            with meter.watch(target):
                step()
        assert float(meter.compute()["ce"]) == approx(expected)
