"""Tests of per-dataloader metrics, for dataloaders that run sequentially or are combined into one batch."""

import pytest
import torch
from pytorch_lightning.utilities import CombinedLoader

from ppl_metrics import PerplexityWarning
from tests.support.helpers import approx
from tests.support.models import (
    Bigram,
    CombinedBatchBigram,
    assert_logged,
    compute_expected_metrics,
    compute_loss_from_probabilities,
    compute_mean_loss,
    make_loader,
    make_single_token_loader,
    make_tokens,
    make_trainer,
    return_logits,
    return_mean_nll,
    run_validation,
    sum_sub_batch_losses,
)

DATA, OTHER = make_tokens(10), make_tokens(7, seed=1)


@pytest.mark.parametrize("names", [("0", "1"), ("wiki", "日本語 <b>(1)/dataloader_idx_2")])
@pytest.mark.parametrize("wrap", [lambda loaders: loaders, lambda loaders: CombinedLoader(loaders, "sequential")])
def test_sequential_loaders_log_separate_keys(names, wrap):
    loaders = [make_single_token_loader(1 / 2), make_single_token_loader(1 / 8)]
    logged = run_validation(
        Bigram(compute_loss_from_probabilities),
        wrap(loaders if names[0] == "0" else dict(zip(names, loaders, strict=True))),
    )
    assert_logged(logged, {f"val_ppl/{names[0]}": 2, f"val_ppl/{names[1]}": 8, "val_ppl": 4, "val_tokens": 2})


def make_concatenating_step(step):
    return lambda module, sub_batches: step(module, *map(torch.cat, zip(*sub_batches, strict=True)))


@pytest.mark.parametrize(
    "step", [sum_sub_batch_losses, make_concatenating_step(compute_mean_loss), make_concatenating_step(return_logits)]
)
def test_combined_loader_logs_separate_keys(step):
    def make_combined_loader():
        return CombinedLoader({"a": make_loader(*DATA), "b": make_loader(*OTHER)}, "max_size")

    trainer = make_trainer()
    trainer.fit(CombinedBatchBigram(step), make_combined_loader(), make_combined_loader())
    for stage in ("train", "val"):
        concatenated = map(torch.cat, zip(DATA, OTHER, strict=True))
        assert_logged(
            trainer,
            compute_expected_metrics(stage, *DATA, "/a"),
            compute_expected_metrics(stage, *OTHER, "/b"),
            compute_expected_metrics(stage, *concatenated),
        )


def test_combined_loader_unattributable_tokens_log_overall_keys_only():
    with pytest.warns(PerplexityWarning, match="per-dataloader metrics are not reported"):
        logged = run_validation(
            CombinedBatchBigram(make_concatenating_step(return_mean_nll)),
            CombinedLoader({"a": make_loader(*DATA), "b": make_loader(*OTHER)}, "max_size"),
        )
    assert logged == approx(compute_expected_metrics("val", *map(torch.cat, zip(DATA, OTHER, strict=True))))
