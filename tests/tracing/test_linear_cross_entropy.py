"""`F.linear_cross_entropy` with a weight of shape [classes, *axes, features]."""

import pytest
import torch
import torch.nn.functional as F

from ppl_metrics import PerplexityMeter
from tests.support.helpers import approx, compute_reference_nll

pytestmark = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs F.linear_cross_entropy")


@pytest.mark.parametrize(
    ("axes", "has_bias", "is_compiled"), [((1,), False, False), ((3, 2), True, False), ((4,), True, True)]
)
def test_linear_cross_entropy_with_extra_axes(axes, has_bias, is_compiled):
    hidden, weight = torch.randn(9, 4), torch.randn(7, *axes, 4, requires_grad=True)
    bias = torch.randn(7, *axes) if has_bias else None
    target = torch.randint(7, (9, *axes))
    target.view(-1)[::4] = -100

    def compute_loss(hidden, target):
        return F.linear_cross_entropy(hidden, weight, target, linear_bias=bias)

    step = torch.compile(compute_loss, backend="aot_eager", fullgraph=True) if is_compiled else compute_loss
    meter = PerplexityMeter(accuracy=True, entropy=True)
    with meter.watch(target):
        step(hidden, target).backward()

    logits = torch.einsum("nf,c...f->nc...", hidden.double(), weight.detach().double()) + (bias if has_bias else 0)
    rows, ids = logits.movedim(1, -1)[target >= 0], target[target >= 0]
    expected = {
        "tokens": len(ids),
        "ce": compute_reference_nll(rows, ids).mean(),
        "accuracy": (rows.argmax(-1) == ids).double().mean().item(),
        "entropy": torch.special.entr(rows.softmax(-1)).sum(-1).mean().item(),
    }
    assert {key: float(meter.compute()[key]) for key in expected} == approx(expected)
