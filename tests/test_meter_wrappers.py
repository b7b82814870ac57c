"""`PerplexityMeter` in torchmetrics' collections and wrappers, and its `plot`."""

import itertools

import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection, wrappers

from ppl_metrics import PerplexityMeter
from tests.support.helpers import approx

TARGET = torch.ones(2, 3, dtype=torch.long)


def make_uniform_logits(vocab_size):
    return torch.zeros(2, 3, vocab_size)


def test_collection_filters_keywords_of_other_members():
    collection = MetricCollection({"meter": PerplexityMeter(), "mean": MeanMetric()})
    inputs = {"preds": make_uniform_logits(8), "target": TARGET, "groups": "a", "value": torch.ones(1)}
    collection.update(**inputs)
    assert collection(**inputs)["ppl/a"] == approx(8)
    assert collection.compute()["tokens"] == 12


def test_direct_call_rejects_misspelled_keyword():
    meter = PerplexityMeter()
    for add_batch in (meter, meter.update):
        with pytest.raises(TypeError, match="attention_masks"):
            add_batch(make_uniform_logits(8), TARGET, attention_masks=TARGET)


@pytest.mark.filterwarnings("ignore:.*called before the ``update``")
@pytest.mark.parametrize("method", ["update", "forward", "compute"])
@pytest.mark.parametrize("name", ["Running", "BootStrapper", "ClasswiseWrapper", "MinMaxMetric", "MultioutputWrapper"])
def test_tensor_wrappers_reject_meter(name, method):
    wrapper = getattr(wrappers, name)(PerplexityMeter(), *([2] if name == "MultioutputWrapper" else []))
    inputs = () if method == "compute" else (make_uniform_logits(8), TARGET)
    with pytest.raises(TypeError, match=f"`{name}`.*`PerplexityMeter`.*Wrap `Perplexity`"):
        getattr(wrapper, method)(*inputs)


def test_min_max_wrapper_accepts_indexed_meter():
    wrapper = wrappers.MinMaxMetric(PerplexityMeter()["ppl"])
    wrapper.update(make_uniform_logits(8), TARGET)
    assert wrapper.compute()["max"] == approx(8)


def test_multitask_wrapper_and_input_transformer_accept_meter():
    doubled = wrappers.LambdaInputTransformer(PerplexityMeter(), transform_pred=lambda logits: logits.repeat(1, 1, 2))
    wrapper = wrappers.MultitaskWrapper({"plain": PerplexityMeter(), "doubled": doubled})
    wrapper.update(dict.fromkeys(wrapper.keys(), make_uniform_logits(8)), dict.fromkeys(wrapper.keys(), TARGET))
    assert {name: result["ppl"].item() for name, result in wrapper.compute().items()} == approx(
        {"plain": 8, "doubled": 16}
    )


def test_tracker_and_plot_accept_meter():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    tracker = wrappers.MetricTracker(PerplexityMeter())
    key_tracker = wrappers.MetricTracker(PerplexityMeter()["ppl"], maximize=False)
    for vocab_size, wrapper in itertools.product((8, 2, 4), (tracker, key_tracker)):
        wrapper.increment()
        wrapper.update(make_uniform_logits(vocab_size), TARGET)
    assert key_tracker.best_metric(return_step=True) == (approx(2), 1)
    with pytest.raises(TypeError, match="Track one key"):
        tracker.best_metric()
    meter = tracker[-1]
    for (_, axes), expected in [
        (meter.plot(), [4]),
        (meter.plot([epoch.compute() for epoch in list(tracker)[1:]]), [8, 2, 4]),
        (tracker.plot(), [8, 2, 4]),
    ]:
        (line,) = (line for line in axes.lines if line.get_label() == "ppl")
        assert line.get_ydata().tolist() == approx(expected)
    assert "tokens" not in meter.plot()[1].get_legend_handles_labels()[1]
    pyplot.close("all")
