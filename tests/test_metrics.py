"""Values, input validation, state handling and torchmetrics integration of the metric classes."""

import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics import MetricCollection

from ppl_metrics import (
    BitsPerByte,
    CrossEntropy,
    Entropy,
    Perplexity,
    PerplexityCallback,
    PerplexityMeter,
)
from tests.support.helpers import approx, compute_reference_ce, compute_reference_nll, compute_reference_ppl


def make_batch(*shape, vocab_size=9):
    return torch.randn(*shape, vocab_size), torch.randint(vocab_size, shape)


def test_cross_entropy_weights_tokens_equally():
    metric = CrossEntropy()
    metric.update(nll=torch.tensor([1.0]))
    metric.update(nll=torch.tensor([3.0, 3.0, 3.0]))
    assert metric.compute().item() == 2.5


def test_perplexity_exponentiates_the_mean():
    metric = Perplexity()
    metric.update(mean_nll=1.0, tokens=1)
    metric.update(mean_nll=torch.tensor(3.0), tokens=torch.tensor(1))
    assert metric.compute().item() == approx(math.exp(2))
    assert metric.compute().dtype == torch.float32


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=6), st.integers(0, 999))
def test_perplexity_invariant_to_batching_input_form_and_merging(batch_specs, seed):
    torch.manual_seed(seed)
    sizes = [size for size, _ in batch_specs]
    logits, target = make_batch(sum(sizes) + 1, 4)
    target[1:][torch.rand(sum(sizes), 4) < 0.4] = -100
    metric = Perplexity()
    metric.update(logits[:1], target[:1])
    for x, y, (_, form) in zip(logits[1:].split(sizes), target[1:].split(sizes), batch_specs, strict=True):
        nll, tokens = torch.tensor(compute_reference_nll(x, y)), (y != -100).sum()
        other = Perplexity()
        if form == 0:
            other(x, y)
        elif form == 1:
            other.update(nll=nll.masked_fill(y == -100, math.nan), target=y)
        elif form == 2:
            other.update(nll=nll, mask=y != -100)
        else:
            other.update(mean_nll=nll.sum() / tokens, tokens=tokens)
        metric.merge_state(other)
    assert metric.compute().item() == approx(compute_reference_ppl(logits, target))


def test_update_nll_with_shift_requires_longer_target():
    logits, target = make_batch(2, 5)
    target[0, 2] = -100
    metric = CrossEntropy(shift=True)
    nll = torch.tensor(compute_reference_nll(logits[:, :-1], target[:, 1:]))
    assert metric(nll=nll, target=target).item() == approx(compute_reference_ce(logits[:, :-1], target[:, 1:]))
    with pytest.raises(ValueError, match="shift"):
        metric.update(nll=nll, target=target[:, 1:])


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), torch.nn.Module.half, lambda m: m.type(torch.half)])
def test_state_exact_after_large_count_and_dtype_cast(cast):
    metric = CrossEntropy()
    metric.update(mean_nll=2.0, tokens=10**10 + 1)
    cast(torch.nn.Sequential(metric))
    for _ in range(300):
        metric.update(nll=torch.full((251,), 9.0))
    assert metric.count.item() == 10**10 + 1 + 75300
    assert metric.total_log_probs.item() == 2 * (10**10 + 1) + 9 * 75300
    metric.reset()
    assert metric.count.dtype == torch.float64


def test_update_ignores_unscored_nan():
    logits, target = make_batch(4)
    logits[0] = math.nan
    metric = Perplexity()
    metric.update(logits, target, torch.tensor([0, 1, 1, 1]))
    metric.update(mean_nll=math.nan, tokens=0)
    assert metric.compute().item() == approx(compute_reference_ppl(logits[1:], target[1:]))
    metric.update(logits, target)
    assert metric.compute().isnan()


LOGITS, TARGET = torch.zeros(2, 3, 5), torch.zeros(2, 3).long()
INVALID_INPUTS = [
    ({"preds": LOGITS.transpose(1, 2), "target": TARGET}, r"preds\.transpose\(1, 2\)"),
    ({"preds": LOGITS, "target": TARGET[:, 1:]}, "shift=True"),
    ({"preds": LOGITS, "target": TARGET.flatten()}, r"shape \[2, 3\].*got \[6\]"),
    ({"preds": LOGITS, "target": TARGET - 1}, "holds -1.*ignore_index"),
    ({"preds": LOGITS, "target": TARGET + 5}, r"holds 5.*\(0 to 4\)"),
    ({"preds": LOGITS, "target": TARGET.float()}, r"target\.long\(\)"),
    ({"preds": LOGITS, "target": TARGET.bool()}, "integer token ids"),
    ({"preds": LOGITS, "target": TARGET.tolist()}, "`target` must be a tensor"),
    ({"preds": LOGITS, "target": LOGITS + 1}, "probabilities.*sums to 5"),
    ({"preds": LOGITS, "target": torch.tensor([2.0, -1, 0, 0, 0]).expand(2, 3, 5)}, "minimum -1"),
    ({"preds": LOGITS, "target": LOGITS + math.nan}, "probabilities"),
    ({"preds": TARGET, "target": TARGET}, "`preds` must be floating"),
    ({"preds": LOGITS, "target": TARGET, "mask": TARGET[0]}, "`mask` must have shape"),
    ({"preds": LOGITS, "target": TARGET, "mask": TARGET + 0.5}, "only 0 and 1"),
    ({"preds": LOGITS, "target": TARGET, "attention_mask": TARGET - math.inf}, "additive"),
    ({"preds": LOGITS}, "Got `preds`"),
    ({"preds": LOGITS, "target": TARGET, "nll": TARGET.float()}, "Got `preds`, `target`, `nll`"),
    ({"mean_nll": 1.0}, "Got `mean_nll`"),
    ({"mean_nll": 1.0, "tokens": 2, "mask": TARGET}, "without a mask"),
    ({"mean_nll": torch.ones(2), "tokens": 2}, "one number"),
    ({"mean_nll": 1.0, "tokens": -2}, "non-negative integer"),
    ({"mean_nll": 1.0, "tokens": 2.5}, "non-negative integer"),
    ({"mean_nll": 1.0, "tokens": torch.tensor(257.0).bfloat16()}, "rounds a count"),
    ({"nll": torch.tensor(1.0)}, "`mean_nll` and `tokens`"),
    ({"nll": -torch.ones(2)}, "Negate"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_INPUTS)
@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_invalid_input_raises_and_preserves_state(arguments, message, dist_sync_on_step):
    metric = CrossEntropy(dist_sync_on_step=dist_sync_on_step)
    metric.update(mean_nll=2.0, tokens=3)
    for call in (metric.update, metric):
        with pytest.raises((ValueError, TypeError), match=message):
            call(**arguments)
    metric.update(mean_nll=6.0, tokens=1)
    assert (metric.compute().item(), metric.update_count) == (3, 2)


@pytest.mark.parametrize(
    "option", [{"unit": "bit"}, {"average": "mean"}, {"ignore_index": [0]}, {"shift": "no"}, {"x": 1}]
)
def test_constructor_rejects_invalid_options(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        CrossEntropy(**option)


def test_cross_entropy_sequence_average():
    metric = CrossEntropy(average="sequence")
    metric.update(nll=torch.tensor([[1.0, 9.0], [3.0, 5.0]]), mask=torch.tensor([[1, 0], [1, 1]]))
    metric.update(nll=torch.tensor([7.0, 7.0, 7.0]))
    assert metric.compute().item() == 4
    with pytest.raises(ValueError, match="Pass `nll`"):
        metric.update(mean_nll=1.0, tokens=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("metric_class", [Perplexity, Entropy])
def test_update_rejects_probabilities_in_any_batch(metric_class, dtype):
    logits, target = make_batch(3, 4)
    metric = metric_class()
    expected = metric(logits.log_softmax(-1), target=target).item()
    for add_batch in (metric, metric.update):
        with pytest.raises(ValueError, match="looks like probabilities"):
            add_batch(logits.to(dtype).softmax(-1), target=target)
    assert metric.compute().item() == expected


def test_compiled_update_rejects_probabilities_in_compute():
    logits, target = make_batch(3, 4)
    metric = Perplexity()
    update = torch.compile(lambda *batch: metric.update(*batch), backend="eager", fullgraph=True)
    update(logits, target)
    update(logits.softmax(-1), target)
    with pytest.raises(ValueError, match=r"1 batch.*probabilities as `preds`"):
        metric.compute()
    assert metric.compute().item() == approx(compute_reference_ppl(logits, target))


class ClippedPerplexity(Perplexity):
    def update(self, nll):
        super().update(nll=nll.clamp(max=2))


def test_subclass_keeps_separate_state_in_collection():
    collection = MetricCollection({"plain": Perplexity(), "clipped": ClippedPerplexity()})
    for value in (1.0, 5.0):
        collection.update(nll=torch.tensor([value]))
    values = {name: value.item() for name, value in collection.compute().items()}
    assert values == approx({"plain": math.exp(3), "clipped": math.exp(1.5)})


def test_subclass_loads_and_merges_state_of_parent_class():
    parent, subclass = Perplexity(), ClippedPerplexity()
    parent.update(nll=torch.tensor([3.0]))
    parent.persistent(True)
    subclass.load_state_dict(parent.state_dict())
    subclass(torch.tensor([9.0]))
    parent.merge_state(subclass)
    assert parent.compute().item() == approx(math.exp(8 / 3))


@pytest.mark.parametrize(("ignore_index", "expected"), [(-100, 1.5), (0, 2.5), (None, 2.0)])
def test_entropy_skips_ignored_targets_in_collection(ignore_index, expected):
    logits = torch.zeros(3, 8)
    logits[0, 2:] = logits[1, 4:] = -math.inf
    target = torch.tensor([0, 1, -100 if ignore_index == -100 else 2])
    collection = MetricCollection([Entropy(ignore_index, unit="bits"), Perplexity(ignore_index)])
    assert collection(preds=logits, target=target)["Entropy"].item() == approx(expected)


def test_forward_value_and_gradient_match_torchmetrics():
    actual_metric, reference_metric = Perplexity(ignore_index=2), torchmetrics.text.Perplexity(ignore_index=2)
    for _ in range(3):
        logits, target = make_batch(2, 6)
        logits.requires_grad_()
        values = [metric(logits, target) for metric in (actual_metric, reference_metric)]
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))
    torch.testing.assert_close(actual_metric.compute(), reference_metric.compute())
    assert actual_metric.update_count == 3


def test_forward_releases_logits():
    metric = Perplexity()
    logits = torch.randn(8, 40000, requires_grad=True) * 2
    logits_ref = weakref.ref(logits)
    assert metric(logits, torch.zeros(8).long()).requires_grad
    del logits
    gc.collect()
    assert logits_ref() is None


def test_forward_uses_subclass_overrides():
    class Shifted(Perplexity):
        def update(self, preds, target):
            super().update(preds[:, :-1], target[:, 1:])

        def compute(self):
            return super().compute() + 1

    logits, target = make_batch(2, 6)
    assert Shifted()(logits, target).item() == approx(compute_reference_ppl(logits[:, :-1], target[:, 1:]) + 1)


@pytest.mark.parametrize("make_metric", [Perplexity, CrossEntropy, lambda: BitsPerByte([1] * 9)])
def test_state_survives_clone_pickle_and_state_dict(make_metric, tmp_path):
    metric = make_metric()
    expected = metric(*make_batch(2, 6)).item()
    assert not metric.state_dict()
    metric.persistent(True)
    torch.save(metric.state_dict(), tmp_path / "state.pt")
    loaded = make_metric()
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for copy in (metric.clone(), pickle.loads(pickle.dumps(metric)), loaded):
        copy.update(nll=torch.zeros(0), target=torch.zeros(0).long())
        assert copy.compute().item() == expected
        copy.reset()
        assert copy.count == 0
    assert metric.compute().item() == expected


def test_state_from_torchmetrics_loads_and_merges():
    logits, target = make_batch(2, 6)
    reference_metric, actual_metric = torchmetrics.text.Perplexity(), Perplexity()
    reference_metric.update(logits[:1], target[:1])
    reference_metric.persistent(True)
    actual_metric.load_state_dict(reference_metric.state_dict())
    actual_metric.merge_state(reference_metric.metric_state)
    assert actual_metric.count.dtype == torch.float64
    actual_metric.update(logits[[1, 1]], target[[1, 1]])
    assert actual_metric.compute().item() == approx(compute_reference_ppl(logits, target))


def test_load_state_dict_released_keys():
    metric = Perplexity()
    state_dict = {"total_log_probs": 6.0, "count": 3.0, "bad_batches(ignore_index=-100, shift=False, per token)": 0.0}
    metric.load_state_dict({name: torch.tensor(value, dtype=torch.float64) for name, value in state_dict.items()})
    metric.update(mean_nll=2.0, tokens=1)
    assert metric.compute().item() == approx(math.exp(2))


def test_metric_inside_torchmetrics_wrappers():
    running, doubled = torchmetrics.wrappers.Running(CrossEntropy(), window=2), 2 * CrossEntropy()
    for loss in (1.0, 2.0, 6.0):
        running(nll=torch.tensor([loss]))
        doubled.update(nll=torch.tensor([loss]))
    assert (running.compute(), doubled.compute()) == (4, 6)


def test_merge_state_rejects_different_settings():
    with pytest.raises(ValueError, match="same settings"):
        Perplexity().merge_state(Perplexity(average="sequence"))


def test_collection_groups_only_equal_settings():
    collection = MetricCollection({"ppl": Perplexity(), "ce": CrossEntropy(), "no_zero": Perplexity(0)})
    logits, target = make_batch(2, 6)
    target[0], target[1, 0] = 1, 0
    collection.update(logits[:1], target[:1])
    collection.update(logits[1:], target[1:])
    values = collection.compute()
    assert values["ppl"].item() == approx(compute_reference_ppl(logits, target))
    assert values["ce"].item() == approx(compute_reference_ce(logits, target))
    assert values["no_zero"].item() == approx(compute_reference_ppl(logits, target.masked_fill(target == 0, -100)))
    assert len(collection.compute_groups) == 2


def test_plot_current_value():
    pytest.importorskip("matplotlib").use("agg")
    metric = Perplexity()
    value = metric(*make_batch(3))
    assert metric.plot()[1].lines[0].get_ydata()[0] == approx(value.item())


def test_state_created_in_inference_mode_or_on_meta():
    with torch.inference_mode():
        metric = CrossEntropy()
        metric(nll=torch.ones(1))
    metric(nll=torch.full((1,), 3.0, requires_grad=True))
    assert metric.compute() == 2
    with torch.device("meta"):
        parent = torch.nn.Sequential(CrossEntropy())
    assert parent.to_empty(device="cpu")[0](nll=torch.ones(2)) == 1


@pytest.mark.parametrize("method", ["update", "forward"])
def test_compiled_update_defers_errors(method):
    torch.compiler.reset()
    metric = Perplexity()
    step = torch.compile(lambda x, y: getattr(metric, method)(x * 1, y), fullgraph=True)
    logits, target = make_batch(12, 6)
    for index, (x, y) in enumerate(zip(logits, target, strict=True)):
        step(x, y)
        if index == 1:
            step(x, y.index_fill(0, torch.tensor(2), 9))
    with pytest.raises(ValueError, match=r"1 batch.*outside the vocabulary"):
        metric.compute()
    assert metric.compute().item() == approx(compute_reference_ppl(logits, target))


def test_compiled_state_created_outside_cuda_graphs():
    output_ops = []

    def record_output_ops(graph, example_inputs):
        output_ops.extend(output.args[0].target for output in graph.graph.output_node().args[0])
        return graph

    torch.compiler.reset()
    metric, (logits, target) = Perplexity(), make_batch(2, 6)
    torch.compile(lambda: metric.update(logits, target), backend=record_output_ops, fullgraph=True)()
    assert len(output_ops) == 3
    assert all(torch.Tag.cudagraph_unsafe in op.tags for op in output_ops)
    assert metric.compute().item() == approx(compute_reference_ppl(logits, target))


@pytest.mark.parametrize("metric_class", [Perplexity, PerplexityMeter])
def test_update_thread_safety(metric_class):
    metric, (logits, target) = metric_class(), make_batch(3, 4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: metric.update(logits, target), range(1000)))
    assert (metric.count if metric_class is Perplexity else metric.compute()["tokens"]) == 12_000


def test_update_without_device_sync():
    """A meta tensor has no values, so any device sync raises."""
    logits, target = (tensor.to("meta") for tensor in make_batch(2, 6))
    for metric in (Perplexity(shift=True), BitsPerByte([1] * 9)):
        metric.update(logits, target, target, attention_mask=target)
        assert metric(logits, target).is_meta
    metric = CrossEntropy()
    metric.update(logits, logits)
    metric.update(nll=logits)
    metric.update(mean_nll=logits.sum(), tokens=target.sum())
    assert metric.count.is_meta


def test_bits_per_byte_values_and_errors():
    lengths = np.array([0, 1, 2, 3, 4, 1, 1, 2, 5], dtype=np.uint8)
    logits, target = make_batch(3, 8)
    target[0, :3] = torch.tensor([0, -100, 0])
    sizes = lengths[target.clamp(min=0)]
    nll = compute_reference_nll(logits, target)
    expected = nll[sizes > 0].sum() / math.log(2) / sizes.sum()
    assert BitsPerByte(lengths)(logits, target).item() == approx(expected)
    assert BitsPerByte(lengths.tolist())(nll=torch.tensor(nll), target=target).item() == approx(expected)
    with pytest.raises(ValueError, match="needs the id"):
        BitsPerByte(lengths).update(mean_nll=1.0, tokens=1)
    with pytest.raises(ValueError, match="outside `token_bytes`"):
        BitsPerByte([1, 1]).update(logits, target)
    with pytest.raises(ValueError, match="non-negative integer"):
        BitsPerByte([1.5])


@pytest.mark.parametrize("metric_class", [BitsPerByte, PerplexityMeter, PerplexityCallback])
@pytest.mark.parametrize(
    ("token_bytes", "error_type", "actual"),
    [
        ("gpt2", TypeError, "'gpt2' of type str"),
        (["a", "b"], TypeError, "['a', 'b'] of type list"),
        ([[1], [1, 2]], TypeError, "[[1], [1, 2]] of type list"),
        ([1, None], TypeError, "[1, None] of type list"),
        ({"a": 1}, TypeError, "{'a': 1} of type dict"),
        (np.array(["a"]), TypeError, "array(['a'], dtype='<U1') of type ndarray"),
        (len, TypeError, "<built-in function len> of type builtin_function_or_method"),
        (50257, ValueError, "torch.int64 of shape []"),
        ([], ValueError, "torch.float32 of shape [0]"),
        ([[1, 2]], ValueError, "torch.int64 of shape [1, 2]"),
        ([1j], ValueError, "torch.complex64 of shape [1]"),
        ([True], ValueError, "torch.bool of shape [1]"),
        ([1, -2], ValueError, "the value -2"),
    ],
)
def test_token_bytes_invalid(token_bytes, error_type, actual, metric_class):
    with pytest.raises(error_type) as error:
        metric_class(token_bytes=token_bytes)
    assert str(error.value) == (
        f"`token_bytes` must be a tensor or sequence with one non-negative integer per token id, but got {actual}. "
        "For a Hugging Face tokenizer, pass `token_byte_lengths(tokenizer)`."
    )


@pytest.mark.parametrize(
    ("metric", "names"),
    [
        (Perplexity(), {"ignore_index", "shift", "average"}),
        (CrossEntropy(), {"ignore_index", "shift", "average", "unit"}),
        (BitsPerByte([1]), {"ignore_index", "shift", "average", "token_bytes"}),
        (Entropy(), {"unit", "ignore_index"}),
    ],
)
def test_pickled_attribute_names(metric, names):
    """Released pickles hold these attributes, so renaming one breaks them, and a new one needs a class default."""
    common_names = {"_is_in_forward", "_faults_name", "_checked_preds"}
    torchmetrics_names = vars(torchmetrics.text.Perplexity()).keys() - {"ignore_index"}
    assert type(metric).__module__ == "ppl_metrics.metrics"
    assert vars(metric).keys() - torchmetrics_names == names | common_names | {metric._faults_name}


def test_entropy_with_mask():
    metric = Entropy(unit="bits")
    metric.update(torch.zeros(1, 2))
    metric.update(torch.zeros(2, 2, 8), torch.tensor([[1, 1], [1, 0]]))
    assert metric.compute().item() == approx(2.5)


def test_load_state_dict_rejects_negative_sum():
    metric = Perplexity()
    metric.persistent(True)
    metric.update(torch.zeros(3, 8), torch.tensor([1, 2, 3]))
    with pytest.raises(ValueError, match="must be non-negative"):
        metric.load_state_dict(metric.state_dict() | {"total_log_probs": torch.tensor(-50.0)})
    assert metric.compute() == approx(8)


@pytest.mark.parametrize("arguments", [{"nll": torch.tensor([-0.005])}, {"mean_nll": -0.005, "tokens": 3}])
def test_forward_clamps_slightly_negative_nll(arguments):
    assert Perplexity()(**arguments) == 1


def test_forward_thread_safety():
    metric = Perplexity()
    logits = torch.zeros(10, 8)
    target = torch.zeros(10, dtype=torch.int64)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: metric(logits, target), range(1000)))
    assert metric.count == 10_000
