"""Loss calls on a side stream and during the capture of a CUDA graph, on a simulated device and on CUDA."""

import pytest
import torch
import torch.nn.functional as F

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from tests.support.helpers import approx, compute_reference_nll
from tests.support.simulated_device import DEVICE, simulate_accelerator

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


def make_inputs(device):
    return torch.randn(64, 100).to(device), torch.randint(100, (64,)).to(device)


def compute_masked_loss(logits, target):
    return (F.cross_entropy(logits, target, reduction="none") * (target > 3)).sum()


def test_host_copy_waits_for_side_stream_before_its_first_launch(monkeypatch):
    meter, side_stream = PerplexityMeter(), object()
    with simulate_accelerator(monkeypatch) as device:
        device.wait_stream = device.launches.append
        logits, target = make_inputs(DEVICE)
        with meter.watch(target):
            F.cross_entropy(logits, target)
        assert device not in device.launches
        with meter.watch(target), monkeypatch.context() as patch:
            patch.setattr(torch.accelerator, "current_stream", lambda _: side_stream)
            F.cross_entropy(logits, target)
            device.launches.clear()
        assert device.launches[0] is side_stream


@pytest.mark.parametrize("ends_inside_watch", [True, False])
def test_capture_adds_no_launch_or_sync_and_is_rejected(ends_inside_watch, monkeypatch):
    meter, is_capturing = PerplexityMeter(stage="train"), True
    with simulate_accelerator(monkeypatch) as device:
        logits, target = make_inputs(DEVICE)
        device.launches.clear()
        compute_masked_loss(logits, target)
        expected_launches = list(device.launches)
        device.launches.clear()
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        with meter.watch(target) as step:
            step.outputs = compute_masked_loss(logits, target)
            assert (device.launches, device.sync_count) == (expected_launches, 0)
            is_capturing = not ends_inside_watch
        if is_capturing:
            meter.update(logits, target)
            assert (device.launches, device.sync_count) == (expected_launches, 0)
        (error,) = meter.sync_ranks().epoch.errors
    assert "capture of a CUDA graph" in error.message


@requires_cuda
def test_cuda_loss_on_side_stream_matches_reference():
    meter, stream, batches = PerplexityMeter(), torch.cuda.Stream(), [make_inputs("cuda") for _ in range(4)]
    torch.cuda.synchronize()
    for logits, target in batches:
        with meter.watch(target), torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            F.cross_entropy(logits, target)
    expected = sum(compute_reference_nll(*batch).mean() for batch in batches) / len(batches)
    assert meter.compute()["ce"].item() == approx(expected)


@requires_cuda
def test_cuda_graph_replays_after_rejected_loss_call():
    (logits, target), graph, losses = make_inputs("cuda"), torch.cuda.CUDAGraph(), []
    F.cross_entropy(logits, target)

    def capture_step():
        with PerplexityMeter().watch(target) as step, torch.cuda.graph(graph):
            step.outputs = F.cross_entropy(logits, target)
            losses.append(step.outputs)

    with pytest.raises(UnsupportedStepError, match="capture of a CUDA graph"):
        capture_step()
    logits.mul_(2)
    graph.replay()
    assert losses[0].item() == approx(F.cross_entropy(logits, target).item())
