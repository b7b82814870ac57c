"""The default metrics, which all meters of a process share."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from ppl_metrics.aggregation import user_metrics
from ppl_metrics.metrics import get_state_lock
from ppl_metrics.utilities.compute import Sums


def test_default_metric_is_not_cleared_while_another_thread_computes(monkeypatch):
    """Suspend a worker thread just after it releases the lock, and let it finish during this thread's computation."""
    metric = user_metrics.get_default_metrics("nats")["ce"]
    has_released, should_resume = threading.Event(), threading.Event()
    compute = user_metrics._compute_without_sync

    @contextlib.contextmanager
    def suspend_after_release():
        with get_state_lock():
            yield
        has_released.set()
        assert should_resume.wait(20)

    def compute_after_worker(metric):
        should_resume.set()
        future.result(20)
        return compute(metric)

    monkeypatch.setattr(user_metrics, "get_state_lock", suspend_after_release)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(metric.compute_values, None, Sums(nll=3.0, tokens=3.0))
        assert has_released.wait(20)
        monkeypatch.setattr(user_metrics, "_compute_without_sync", compute_after_worker)
        assert metric.compute_values(None, Sums(nll=8.0, tokens=4.0)) == {"ce": 2.0}
    assert future.result() == {"ce": 1.0}
