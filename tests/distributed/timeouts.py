"""Shorter timeouts for the checkpoint rendezvous."""

import contextlib

import pytest

from ppl_metrics.aggregation import distributed


@contextlib.contextmanager
def use_timeouts(short, long=30):
    """Set both timeouts, in seconds. A timeout inside the block does not shorten the waits after it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "TIMEOUT_SECONDS", short)
        patch.setattr(distributed, "LATE_RANK_TIMEOUT_SECONDS", long)
        patch.setattr(distributed.CheckpointRendezvous, "_last_timeout_time", -float("inf"))
        yield
