"""Tests of the optional metrics: bits per byte, position buckets, the confidence interval and the macro average."""

import math

import pytest
import torch

from ppl_metrics import PerplexityCallback, PerplexityMeter
from tests.support.helpers import approx
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_expected_nll,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
    return_logits,
    return_mean_nll,
    run_validation,
)

DATA, OTHER = make_tokens(10), make_tokens(7, seed=1)
parametrize_steps = pytest.mark.parametrize("step", [compute_mean_loss, return_logits])


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (compute_mean_loss, {"group_by": "domain"}, "not in the batch"),
        (compute_mean_loss, {"group_by": lambda batch: batch[0][0]}, r"one label per row \(4\)"),
        (compute_mean_loss, {"group_by": lambda batch: "0"}, "both named '0'"),
        (compute_mean_loss, {"token_bytes": [1, 1]}, "outside `token_bytes`"),
        (return_mean_nll, {"interval": 0.9}, "`interval` needs"),
        (return_mean_nll, {"by_position": True}, "`by_position` needs"),
        (return_mean_nll, {"token_bytes": range(11)}, "needs the id"),
    ],
)
def test_options_unsupported_input_raises(step, options, message):
    with pytest.raises(ValueError, match=message):
        run_validation(Bigram(step), [make_loader(*DATA), make_loader(*OTHER)], **options)


@parametrize_steps
def test_bits_per_byte_and_by_position_match_reference(step):
    x, y = make_tokens(9, length=11)
    byte_lengths = y.clamp(min=0).numpy() % 4
    logged = run_validation(
        Bigram(step),
        make_loader(x, y),
        token_bytes=[token_id % 4 for token_id in range(11)],
        by_position=True,
        unit="bits",
    )
    assert logged["val_bpb"] == approx(
        compute_expected_nll(x, y)[byte_lengths > 0].sum() / math.log(2) / byte_lengths.sum()
    )
    positions = {key.partition("/")[2]: value for key, value in logged.items() if "position" in key}
    assert positions == approx(
        {
            f"{start}-{2 * start - 1}": compute_expected_metrics(
                "", x[:, start - 1 : 2 * start - 1], y[:, start - 1 : 2 * start - 1]
            )["_ce"]
            / math.log(2)
            for start in (1, 2, 4, 8)
        }
    )


def test_bits_per_byte_targets_mutated_after_loss_call():
    def step(module, x, y):
        target = x.clone()
        loss = compute_mean_loss(module, x, target)
        target.fill_(1)
        return loss

    x = DATA[0]
    logged = run_validation(Bigram(step), make_loader(*DATA), token_bytes=range(1, 12))
    assert logged["val_bpb"] == approx(compute_expected_nll(x, x).sum() / math.log(2) / (x + 1).sum().item())


def test_by_position_skips_left_padding_of_returned_attention_mask():
    x, attention_mask = DATA[0], (torch.arange(6) >= 2).expand(10, 6)
    module = Bigram(
        lambda module, x, attention_mask: {"logits": module(x), "labels": x, "attention_mask": attention_mask}
    )
    logged = run_validation(module, make_loader(x, attention_mask), by_position=True, shift=True)
    assert logged["val_ce_position/1-1"] == approx(compute_expected_nll(x[:, 2], x[:, 3]).mean())


@parametrize_steps
@pytest.mark.parametrize(("sample_count", "quantile"), [(2, 12.70620474), (10, 2.26215716), (1001, 1.96233908)])
def test_confidence_interval_matches_student_t_ratio_estimator(step, sample_count, quantile):
    x, y = make_tokens(sample_count)
    nll, token_counts = compute_expected_nll(x, y).sum(1), (y != -100).sum(1).numpy()
    ce = nll.sum() / token_counts.sum()
    margin = quantile * (nll - ce * token_counts).std(ddof=1) / math.sqrt(sample_count) / token_counts.mean()
    logged = run_validation(Bigram(step), make_loader(x, y, batch_size=64), interval=0.95)
    assert_logged(logged, {"val_ppl_low": math.exp(max(ce - margin, 0)), "val_ppl_high": math.exp(ce + margin)})


def test_confidence_interval_has_nominal_coverage():
    """Run 1,000 trials, one per group, of 40 variable-length sequences with correlated token losses."""
    sequence_count = 1000 * 40
    nll = (1 + 2 * torch.rand(sequence_count, 1)) * torch.empty(sequence_count, 24).exponential_()  # mean 2
    mask = torch.arange(24) < torch.randint(4, 25, (sequence_count, 1))
    module = Bigram(lambda module, nll, mask: {"nll": nll, "mask": mask})
    logged = run_validation(
        module, make_loader(nll, mask, torch.arange(sequence_count) // 40, batch_size=4000), interval=0.95, group_by=2
    )
    covered_count = sum(
        logged[f"val_ppl_low/{trial}"] < math.exp(2) < logged[f"val_ppl_high/{trial}"] for trial in range(1000)
    )
    assert 930 <= covered_count <= 970


def test_accuracy_without_logits_raises_on_first_step():
    with pytest.raises(ValueError, match="`accuracy` needs logits"):
        make_trainer(PerplexityCallback(accuracy=True)).fit(Bigram(return_mean_nll), make_loader(*make_tokens(16)))


def test_macro_perplexity_weights_groups_equally():
    meter = PerplexityMeter()
    meter.update(nll=torch.tensor([[1.0, 1, 1], [1, 1, 1], [4, 4, 4]]), groups=["a", "a", "b"])
    assert [meter.compute()[key].item() for key in ("ppl", "ppl_macro")] == approx([math.exp(2), math.exp(2.5)])
