"""Fixtures and configuration for the whole test suite."""

import gc
import multiprocessing
import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Dataloader workers and memory measurements then start without these imports, which take longer than they run.
multiprocessing.set_forkserver_preload(["ppl_metrics.lightning", "ppl_metrics.huggingface"])

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)  # The xdist workers already use all cores.


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise traverse all the imported libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks at exit.


@pytest.fixture(autouse=True)
def _set_seed_and_working_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `--dist loadfile`, assign all distributed tests to one worker, so that they share their launches."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "distributed" if nodeid.startswith("tests/distributed/") else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None
