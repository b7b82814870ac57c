"""Unmasked padding and `merge_state` on multiple ranks."""

import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from ppl_metrics import PerplexityMeter
from tests.support.launching import on_ranks
from tests.support.tracing import CausalModel, assert_metrics_match, compute_ce, compute_meter_metrics, make_padded_ids


@on_ranks(2, 4)
def test_unmasked_padding_is_detected_from_rows_of_all_ranks(world_size):
    torch.manual_seed(0)
    model, ids, meter = CausalModel(), make_padded_ids(rows=11, length=12), PerplexityMeter()
    loader = DataLoader(ids, 2, sampler=DistributedSampler(ids, shuffle=False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index, batch in enumerate(loader):
            with meter.watch(batch, loader, index):
                compute_ce(model(batch[:, :-1]), batch[:, 1:])
            metrics = compute_meter_metrics(meter)
    assert_metrics_match(metrics, model(ids[:, :-1]), ids[:, 1:])
    assert ["token id 0" in str(warning.message) for warning in caught] == [True]


@on_ranks(2, 4)
def test_merge_state_counts_replicated_tokens_once_beside_distinct_ones(world_size):
    for order in (1, -1):
        replicated, distinct = PerplexityMeter(), PerplexityMeter()
        replicated.update(nll=torch.tensor([[1.0, 2.0]]))
        distinct.update(nll=torch.tensor([[1.0, 2.0, 3.0 + dist.get_rank()]]))
        meter, other = (replicated, distinct)[::order]
        meter.merge_state(other)
        assert meter.compute()["tokens"] == 2 + 3 * world_size
        assert other.compute()["tokens"] == (3 * world_size if other is distinct else 2)
