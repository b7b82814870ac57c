"""Tests of `group_by`: extracting each sample's label from the batch."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_expected_nll,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
    return_flat_time_major,
    return_logits,
    run_validation,
)

DATA = make_tokens(10)


class DictBatchBigram(Bigram):
    def training_step(self, batch, batch_idx):
        return self.step(self, batch["x"], batch["y"])

    validation_step = training_step


def make_samples(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize("step", [compute_mean_loss, return_logits, return_flat_time_major])
@pytest.mark.parametrize("group_by", ["language", lambda batch: np.array(batch["language"])])
def test_group_by_key_or_callable(step, group_by):
    loader = DataLoader(make_samples(x=DATA[0], y=DATA[1], language=["en"] * 3 + ["日本語"] * 7), batch_size=6)
    trainer = make_trainer(PerplexityCallback(group_by=group_by))
    trainer.fit(DictBatchBigram(step), loader, loader)
    for stage in ("train", "val"):
        english, japanese = zip(*(tensor.split([3, 7]) for tensor in DATA), strict=True)
        assert_logged(
            trainer,
            compute_expected_metrics(stage, *english, "/en"),
            compute_expected_metrics(stage, *japanese, "/日本語"),
            compute_expected_metrics(stage, *DATA),
        )


def test_group_by_time_major_collate():
    def collate_time_major(samples):
        return [torch.stack(column, -1) for column in zip(*samples, strict=True)]

    x, y = make_tokens(14)  # the last batch is square
    groups = torch.arange(14) % 2
    logged = run_validation(
        Bigram(), make_loader(x, y, groups, batch_size=8, collate_fn=collate_time_major), group_by=2, by_position=True
    )
    assert_logged(
        logged,
        compute_expected_metrics("val", x[1::2], y[1::2], "/1"),
        {"val_ce_position/1-1": compute_expected_nll(x, y)[:, 0].mean()},
    )


def test_group_by_targets_indexed_from_module_corpus():
    corpus = DATA[1].expand(10**10, 10, 6)  # too large to allocate an index tensor for
    module = Bigram(lambda module, x, indices: compute_mean_loss(module, x, corpus[indices, indices]))
    logged = run_validation(module, make_loader(DATA[0], torch.arange(10), torch.arange(10) % 2), group_by=2)
    assert_logged(logged, compute_expected_metrics("val", DATA[0][::2], DATA[1][::2], "/0"))


def test_group_by_sample_ids_raises_early():
    calls = []
    module = Bigram(lambda module, x, y: (calls.append(1), compute_mean_loss(module, x, y))[1])
    with pytest.raises(ValueError, match=r"more than 1,000 groups.*sample id"):
        run_validation(module, make_loader(*make_tokens(5000), torch.arange(5000), batch_size=500), group_by=2)
    assert len(calls) == 3
