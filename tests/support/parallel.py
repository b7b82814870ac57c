"""Trainers and step functions shared by the distributed tests."""

import os

import torch.nn.functional as F
from torch.utils.data import DistributedSampler

from ppl_metrics import PerplexityCallback
from tests.support.models import make_trainer


def get_world_size():
    """Return the world size, even before the process group is initialized."""
    return int(os.environ["TEST_WORLD_SIZE"])


def make_parallel_trainer(*callbacks, strategy="ddp", **options):
    node_count = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    return make_trainer(
        *callbacks, strategy=strategy, devices=get_world_size() // node_count, num_nodes=node_count, **options
    )


def run_parallel_validation(module, loaders, *callbacks, **options):
    return make_parallel_trainer(*callbacks, **options).validate(module, loaders, verbose=False)[0]


def get_indices_by_rank(data, **options):
    return [list(DistributedSampler(data[0], get_world_size(), rank, **options)) for rank in range(get_world_size())]


def make_callback_with_all_options():
    return PerplexityCallback(
        group_by=2, interval=0.95, by_position=True, token_bytes=range(11), accuracy=True, entropy=True, worst=3
    )


def compute_time_major_loss(module, x, y):
    return F.cross_entropy(module(x.T).flatten(0, 1), y.T.reshape(-1))
