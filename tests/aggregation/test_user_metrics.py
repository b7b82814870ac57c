"""The `metrics` option of the meter."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.wrappers import Running

from ppl_metrics import CrossEntropy, Entropy, Perplexity, PerplexityMeter, UnsupportedStepError
from ppl_metrics.aggregation import serialization
from tests.support.helpers import approx, capture_warnings
from tests.support.models import Bigram, assert_logged, compute_mean_loss, make_logit_table, make_tokens
from tests.support.user_metrics import (
    FailingMetric,
    MaxNll,
    NllQuantiles,
    compute_bigram_values,
    compute_reference_values,
    make_metrics,
)

pytestmark = pytest.mark.filterwarnings("error::ppl_metrics.PerplexityWarning")
X, Y = make_tokens(14)


def make_updated_meter(rows=slice(None), metrics=None):
    meter = PerplexityMeter(metrics=metrics or make_metrics())
    meter.update(make_logit_table()[X[rows]], Y[rows])
    return meter


@pytest.mark.parametrize("batch_size", [1, 5, 14])
def test_metrics_match_reference_for_any_batch_size(batch_size):
    meter, model = PerplexityMeter(metrics=make_metrics()), Bigram()
    for batch in zip(X.split(batch_size), Y.split(batch_size), strict=True):
        with meter.watch(batch):
            compute_mean_loss(model, *batch)
    assert_logged(meter.compute(), compute_bigram_values(X, Y))


def test_metrics_receive_sequences_from_time_major_loss():
    meter = PerplexityMeter(metrics=make_metrics())
    with meter.watch((X, Y)):
        F.cross_entropy(Bigram()(X.T).flatten(0, 1), Y.T.flatten())
    assert_logged(meter.compute(), compute_bigram_values(X, Y))


def test_metrics_receive_packed_documents_in_linear_memory():
    sizes = []

    class RecordingMetric(MaxNll):
        def update(self, nll, mask):
            sizes.append(nll.numel())
            super().update(nll, mask)

    lengths = [200] + [2, 3] * 40
    ids, logits = torch.randint(11, (1, 400)), torch.randn(1, 400, 11)
    meter = PerplexityMeter(metrics=make_metrics() | {"recording": RecordingMetric()})
    sizes.clear()
    with meter.watch({"ids": ids, "position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}):
        F.cross_entropy(logits.mT, ids)
    nll = F.cross_entropy(logits[0].double(), ids[0], reduction="none")
    rows = ([row.numpy() for row in tensor.split(lengths)] for tensor in (nll, ids[0]))
    assert_logged(meter.compute(), compute_reference_values(*rows))
    assert sum(sizes) <= 800


def test_metrics_exclude_padding_that_is_detected_later():
    x, y = make_tokens(40, length=8)
    x, y = x.clamp(min=1), y.masked_fill(y == 0, 1)  # 0 occurs only as padding
    meter, model = PerplexityMeter(metrics=make_metrics()), Bigram()

    def run_epoch():
        for batch in zip(x.split(2), y.clamp(min=0).split(2), strict=True):
            with meter.watch(batch):
                compute_mean_loss(model, *batch)
            result = meter.compute()
        return result

    assert_logged(capture_warnings(run_epoch)[0], compute_bigram_values(x, y))


def test_forward_returns_batch_values_and_reset_clears_states():
    meter = make_updated_meter(slice(6))
    assert_logged(meter(make_logit_table()[X[6:]], Y[6:]), compute_bigram_values(X[6:], Y[6:]))
    assert_logged(meter.compute(), compute_bigram_values(X, Y))
    meter.reset()
    meter.update(make_logit_table()[X[:6]], Y[:6])
    assert_logged(meter.compute(), compute_bigram_values(X[:6], Y[:6]))


def test_default_keys_equal_metric_classes():
    meter, logits = PerplexityMeter(unit="bits"), make_logit_table()[X]
    meter.update(logits, Y)
    expected = {"ppl": Perplexity()(logits, Y).item(), "ce": CrossEntropy(unit="bits")(logits, Y).item()}
    assert_logged(meter.compute(), expected)


def test_token_mean_metrics_accept_mean_nll():
    meter = PerplexityMeter(metrics={"bits": CrossEntropy(unit="bits")})
    meter.update(mean_nll=2.0, tokens=5)
    assert meter.compute()["bits"] == approx(2 / math.log(2))


def test_sequence_metrics_reject_batch_without_sequences():
    meter = PerplexityMeter(metrics={"seq_ppl": Perplexity(average="sequence")})
    for inputs in ({"mean_nll": 2.0, "tokens": 5}, {"nll": torch.ones(5)}):
        with pytest.raises(UnsupportedStepError, match="`metrics` needs the sequence of each token"):
            meter.update(**inputs)


def test_metric_with_ignore_index_omitted_without_target():
    meter = PerplexityMeter(metrics={"other": Perplexity(ignore_index=0), "max_nll": MaxNll()})
    _, (message,) = capture_warnings(meter.update, nll=torch.ones(2, 3))
    assert "'other' is omitted" in message
    assert meter.compute().keys() == {"ppl", "ce", "tokens", "max_nll"}


def test_metric_named_ppl_replaces_default():
    meter = make_updated_meter(metrics={"ppl": Perplexity(average="sequence")})
    expected = compute_bigram_values(X, Y)
    assert_logged(meter.compute(), {"ppl": expected["seq_ppl"], "ce": math.log(expected["ppl"])})
    assert meter.summary.perplexity == approx(expected["seq_ppl"])


def test_user_objects_unmodified():
    collection = MetricCollection(
        {"ppl": Perplexity(average="sequence", shift=True), "nll": NllQuantiles()}, prefix="my_"
    )
    collection["ppl"](torch.randn(2, 5, 11, requires_grad=True), torch.randint(11, (2, 5)))
    collection["nll"].update(torch.full((3,), 99.0))
    attributes = [dict(vars(metric)) for metric in collection.children()]
    expected = compute_bigram_values(X, Y)
    assert_logged(
        make_updated_meter(metrics=collection).compute(),
        {"my_ppl": expected["seq_ppl"], "my_nll_count": expected["nll_count"]},
    )
    for metric, saved in zip(collection.children(), attributes, strict=True):
        assert all(value is saved[name] for name, value in vars(metric).items())
    assert (collection["ppl"].count, collection["nll"].compute()["count"]) == (2, 3)


@pytest.mark.parametrize("name", ["failing", "ppl"])
def test_failing_update_loses_only_its_key_until_reset(name):
    meter = make_updated_meter(Y.ne(10).all(1), make_metrics() | {name: FailingMetric()})
    assert name in meter.compute()
    rows = Y.eq(10).any(1)
    _, (message,) = capture_warnings(meter.update, make_logit_table()[X[rows]], Y[rows])
    assert f"{name!r} is omitted" in message
    assert "found target 10" in message
    resumed = PerplexityMeter(metrics=make_metrics() | {name: FailingMetric()})
    resumed.load_state_dict(meter.state_dict())
    for result in (meter.compute(), resumed.compute()):
        assert name not in result
        assert_logged(result, {key: value for key, value in compute_bigram_values(X, Y).items() if key != name})
    meter.reset()
    meter.update(nll=torch.ones(1, 2), target=torch.ones(1, 2, dtype=torch.long))
    assert meter.compute()[name] == 1


def test_failing_compute_loses_only_its_key():
    class FailingCompute(MaxNll):
        def compute(self):
            raise ArithmeticError("no result")

    meter = make_updated_meter(metrics={"failing": FailingCompute(), "max_nll": MaxNll()})
    result, (message,) = capture_warnings(meter.compute)
    assert "no result" in message
    assert result.keys() == meter.compute().keys() == {"ppl", "ce", "tokens", "max_nll"}


def test_non_finite_nll_propagates():
    meter = PerplexityMeter(metrics={"seq_ppl": Perplexity(average="sequence")})
    for value in (math.inf, math.nan):
        capture_warnings(meter.update, nll=torch.tensor([[value, 1.0]]))
        result = meter.compute()
        assert [result[key].item() for key in ("ppl", "ce", "seq_ppl")] == approx([value] * 3)


class ConfigurableMetric(Metric):
    def __init__(self, default, reduction, add=lambda total, nll: total + nll.sum(), finish=lambda total: total):
        super().__init__()
        self.add_state("total", default, dist_reduce_fx=reduction)
        self.add, self.finish = add, finish

    def update(self, nll):
        self.total = self.add(self.total, nll)

    def compute(self):
        return self.finish(self.total)


class UnregisteredCount(MaxNll):
    count = 0

    def update(self, nll):
        self.count += nll.numel()

    def compute(self):
        return self.count


class ForwardingEntropy(Entropy):
    def update(self, *args, **kwargs):
        super().update(*args, **kwargs)


ZERO = torch.tensor(0.0)
UNSUPPORTED_METRICS = [
    ([Perplexity()], "must be a dict"),
    ({"a": Perplexity}, "Metric` instance"),
    ({1: Perplexity()}, "non-empty strings"),
    ({"a": Entropy()}, "no logits.*requires `preds`"),
    ({"a": torchmetrics.text.Perplexity()}, "no logits.*requires `preds`"),
    ({"a": ForwardingEntropy()}, "no logits"),
    ({"a": MeanMetric()}, "requires `value`"),
    ({"a": Running(Perplexity())}, "wraps another metric"),
    ({"a": 2 * Perplexity()}, "wraps another metric"),
    ({"a": ConfigurableMetric(ZERO, "mean")}, "`total` cannot be merged.*`mean`"),
    ({"a": ConfigurableMetric(ZERO, None)}, "`total` cannot be merged.*`None`"),
    ({"a": ConfigurableMetric(ZERO, torch.sum)}, "`total` cannot be merged"),
    ({"a": ConfigurableMetric(ZERO + 1, "sum")}, "two test batches"),
    ({"a": ConfigurableMetric(ZERO, "sum", add=lambda total, nll: total / 2 + nll.sum())}, "two test batches"),
    ({"a": UnregisteredCount()}, "two test batches"),
    ({"a": ConfigurableMetric(ZERO, "sum", lambda total, nll: total + nll[0, :2], torch.sum)}, "changed its shape"),
    ({"a": ConfigurableMetric([], "cat", lambda items, nll: [*items, "text"], len)}, "cannot be saved"),
    ({"a": ConfigurableMetric(torch.zeros(3), "sum")}, r"scalar for 'a', but got shape \(3,\)"),
    ({"tokens": MaxNll()}, "built-in key"),
    ({"ppl_step": MaxNll()}, "built-in key"),
    ({"ppl/wiki": MaxNll()}, "built-in key"),
    ({"accuracy": MaxNll()}, "built-in key"),
    ({"ppl": NllQuantiles()}, "scalar for 'ppl'"),
    ({"tokens_x": MaxNll(), "nll": NllQuantiles(), "nll_min": MaxNll()}, "'nll_min' is already in use"),
    ({"unread": ConfigurableMetric(ZERO, "sum", finish=lambda total: {"batches": total})}, "already in use"),
]


@pytest.mark.parametrize(("metrics", "pattern"), UNSUPPORTED_METRICS)
def test_unsupported_metrics_rejected_at_construction(metrics, pattern):
    with pytest.raises(ValueError, match=pattern):
        PerplexityMeter(metrics=metrics, accuracy=True)


def test_float32_sum_state_accumulates_in_float64():
    meter = PerplexityMeter(metrics={"total": ConfigurableMetric(ZERO, "sum")})
    for value in (2.0**24, 1.0, 1.0, 1.0, 1.0):
        meter.update(nll=torch.tensor([[value]]))
    assert meter.compute()["total"].item() == 2**24 + 4


def copy_by_state_dict(meter):
    torch.save(meter.state_dict(), "state.pt")
    loaded = PerplexityMeter(metrics=make_metrics())
    loaded.load_state_dict(torch.load("state.pt", weights_only=True))
    return loaded


def copy_by_merge(meter):
    merged = PerplexityMeter(metrics=make_metrics())
    merged.merge_state(meter)
    return merged


@pytest.mark.parametrize(
    "copy_meter", [copy_by_state_dict, copy_by_merge, copy.deepcopy, lambda meter: pickle.loads(pickle.dumps(meter))]
)
def test_copied_meter_continues_metrics(copy_meter):
    original = make_updated_meter(slice(6))
    meter = copy_meter(original)
    with torch.inference_mode():
        meter.update(make_logit_table()[X[6:9]], Y[6:9])
    meter.update(make_logit_table()[X[9:]], Y[9:])
    assert_logged(meter.compute(), compute_bigram_values(X, Y))
    assert_logged(original.compute(), compute_bigram_values(X[:6], Y[:6]))


def test_merge_state_rejects_other_metrics():
    with pytest.raises(ValueError, match="to have the `metrics`"):
        make_updated_meter(metrics={"a": MaxNll()}).merge_state(make_updated_meter(metrics={"a": NllQuantiles()}))


def test_load_state_dict_omits_new_and_changed_metrics():
    state = make_updated_meter().state_dict()
    changed = {"ce_without_3": CrossEntropy(ignore_index=4), "new": MaxNll(), "max_nll": MaxNll(), "b": CrossEntropy()}
    meter = PerplexityMeter(metrics=changed)
    meter.load_state_dict(state)
    result, messages = capture_warnings(meter.compute)
    assert result.keys() == {"ppl", "ce", "tokens", "max_nll", "b"}
    assert ["no state for it" in message for message in messages] == [True, True]


def test_oversized_metric_state_does_not_prevent_loading(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_METRIC_BYTES", 2000)
    metrics = {"nll": NllQuantiles(), "max_nll": MaxNll()}
    meter = PerplexityMeter(metrics=metrics)
    meter.update(nll=torch.ones(1, 1000))
    loaded = PerplexityMeter(metrics=metrics)
    loaded.load_state_dict(meter.state_dict())
    result, (message,) = capture_warnings(loaded.compute)
    assert "'nll' is omitted" in message
    assert np.array([result["tokens"], result["max_nll"]]).tolist() == [1000, 1]
