"""Randomly generated steps, compared with a float64 reference."""

import torch

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from tests.support import generated_steps
from tests.support.helpers import approx


def test_generated_steps_match_reference_or_are_rejected():
    """Only a focal loss, which is nonlinear, and a 16-bit softmax may be rejected."""
    seeds, rejected = range(800), []
    for seed in seeds:
        case = generated_steps.generate_step(seed)
        meter = PerplexityMeter(by_position=True, group_by="row")
        batch = {"ids": case.ids, "row": torch.arange(len(case.ids))}
        try:
            with torch.inference_mode(not case.has_gradient), meter.watch(batch):
                case.step(batch)
        except UnsupportedStepError as error:
            rejected.append((seed, case.names, str(error)))
            assert "focal" in case.names or {"softmax", "torch.bfloat16"} <= set(case.names), rejected[-1]
            continue
        metrics, expected = meter.compute(), generated_steps.compute_expected_values(case)
        assert {key: metrics[key].item() for key in expected} == approx(expected, 3e-6), (seed, case.names)
    assert len(rejected) <= 0.04 * len(seeds), rejected
