"""Test `PerplexityMeter` in a custom loop, and the merging, copying and serialization of its state."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st

from ppl_metrics import (
    CrossEntropy,
    Perplexity,
    PerplexityCallback,
    PerplexityMeter,
    PerplexityWarning,
    UnsupportedStepError,
)
from tests.support.helpers import ROOT, approx, compute_reference_nll
from tests.support.models import Bigram, compute_mean_loss, make_loader, make_logit_table, make_tokens, make_trainer
from tests.support.tracing import compute_meter_metrics

X, Y = make_tokens(10)
GROUPS = torch.arange(10) % 3
ALL_OPTIONS = {
    "interval": 0.9,
    "by_position": True,
    "token_bytes": range(11),
    "accuracy": True,
    "entropy": True,
    "worst": 4,
}


def make_updated_meter(rows=slice(None), **options):
    meter = PerplexityMeter(**ALL_OPTIONS | options)
    meter.update(make_logit_table()[X[rows]], Y[rows], groups=GROUPS[rows])
    return meter


def test_watch_matches_update_and_callback():
    traced_meter, model, loader = PerplexityMeter(group_by=2, **ALL_OPTIONS), Bigram(), make_loader(X, Y, GROUPS)
    for batch_idx, batch in enumerate(loader):
        with traced_meter.watch(batch, loader, batch_idx):
            compute_mean_loss(model, *batch[:2]).backward()
    (logged,) = make_trainer(PerplexityCallback(group_by=2, **ALL_OPTIONS)).validate(model, loader, verbose=False)
    assert len(logged) == 4 * 8 + 4
    assert compute_meter_metrics(traced_meter) == approx(
        {key.removeprefix("val_"): value for key, value in logged.items()}
    )
    assert compute_meter_metrics(make_updated_meter()) == approx(compute_meter_metrics(traced_meter))


def test_update_matches_metric_classes_for_all_input_forms():
    meter, perplexity, bits = (
        PerplexityMeter(unit="bits", shift=True),
        Perplexity(shift=True),
        CrossEntropy(unit="bits", shift=True),
    )
    nll = torch.tensor(compute_reference_nll(make_logit_table()[X[:, :-1]], X[:, 1:]))
    for metric in (meter, perplexity, bits):
        metric.update(make_logit_table()[X], X, Y != -100)
        metric.update(make_logit_table()[X], X, attention_mask=Y != -100)
        metric.update(nll=nll, target=X)
        metric.update(mean_nll=2.5, tokens=7)
    assert compute_meter_metrics(meter) == approx(
        {"ppl": perplexity.compute().item(), "ce": bits.compute().item(), "tokens": bits.count.item()}
    )


def test_accuracy_and_entropy_match_reference():
    logits = torch.randint(3, (40, 9, 5000)).float()  # many tied maxima
    target = torch.where(torch.rand(40, 9) < 0.5, logits.argmax(-1), 4999 - logits.flip(-1).argmax(-1))
    mask = torch.rand(40, 9) < 0.8
    meter = PerplexityMeter(accuracy=True, entropy=True, unit="bits")
    meter.update(logits, target, mask)
    log_probs = logits.double().log_softmax(-1)
    assert compute_meter_metrics(meter)["accuracy"] == approx(
        (logits.argmax(-1) == target)[mask].double().mean().item()
    )
    assert compute_meter_metrics(meter)["entropy"] == approx(
        -(log_probs.exp() * log_probs).sum(-1)[mask].mean().item() / math.log(2)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean_nll": 1.0, "tokens": 2}, "needs"),
        ({"nll": torch.ones(2, 3), "target": X[:2, :3]}, "`accuracy` needs logits"),
        ({"preds": make_logit_table()[X], "target": X + 11}, "outside the vocabulary"),
        ({"preds": make_logit_table()[X], "target": X, "groups": ["a"] * 3}, r"one label per row \(10\)"),
        ({"preds": make_logit_table()[X], "target": X, "groups": [0.5] * 10}, "a string or an integer"),
        (
            {"preds": torch.zeros(1001, 1, 11), "target": X[0, :1].expand(1001, 1), "groups": range(1001)},
            "1,000 groups",
        ),
        ({"preds": make_logit_table()[X], "target": X, "masks": X}, "masks"),
    ],
)
def test_update_with_invalid_input_raises_and_preserves_state(arguments, message):
    meter = make_updated_meter()
    with pytest.raises((ValueError, TypeError), match=message):
        meter.update(**arguments)
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(make_updated_meter()))


@pytest.mark.parametrize("labels", [["a", None, "b"], np.array(["a", None, "b"]), ("a", None, np.str_("b"))])
def test_update_with_none_label_assigns_no_group(labels):
    meter = PerplexityMeter()
    meter.update(nll=torch.tensor([[1.0], [2.0], [3.0]]), groups=labels)
    assert {key: value for key, value in compute_meter_metrics(meter).items() if key.startswith("ce")} == {
        "ce": 2,
        "ce/a": 1,
        "ce/b": 3,
    }


def test_forward_returns_batch_metrics_and_reset_clears_state():
    meter = make_updated_meter(slice(5))
    batch_metrics = meter(make_logit_table()[X[5:]], Y[5:], groups=GROUPS[5:])
    assert {key: value.item() for key, value in batch_metrics.items()} == approx(
        compute_meter_metrics(make_updated_meter(slice(5, None)))
    )
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(make_updated_meter()))
    meter.reset()
    assert (compute_meter_metrics(meter)["tokens"], meter.worst()) == (0, [])
    assert isinstance(meter, torchmetrics.Metric)


@given(st.permutations(range(10)), st.lists(st.integers(0, 10), min_size=2, max_size=2).map(sorted))
def test_merge_state_is_commutative_and_associative(order, split_indices):
    def merge_meters(first, *others):
        first = copy.deepcopy(first)
        for other in others:
            first.merge_state(other)
        return first

    a, b, c = (make_updated_meter(list(rows)) for rows in np.split(order, split_indices))
    b.compute()
    for merged_meter in (
        merge_meters(a, b, c),
        merge_meters(a, merge_meters(b, c)),
        merge_meters(c, PerplexityMeter(**ALL_OPTIONS), a, b),
    ):
        assert compute_meter_metrics(merged_meter) == approx(compute_meter_metrics(make_updated_meter()))
        assert [sequence.nll for sequence in merged_meter.worst()] == approx(
            [sequence.nll for sequence in make_updated_meter().worst()]
        )


@pytest.mark.parametrize("setting", [{"token_bytes": [1] * 11}, {"ignore_index": 3}, {"shift": True}, {"loss_call": 1}])
def test_merge_and_load_reject_different_counting_settings(setting):
    meter, other = make_updated_meter(), PerplexityMeter(**ALL_OPTIONS | setting)
    for combine in (lambda: meter.merge_state(other), lambda: meter.load_state_dict(other.state_dict())):
        with pytest.raises(ValueError, match=f"a different `{next(iter(setting))}`"):
            combine()
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(make_updated_meter()))


def test_parent_state_dict_has_only_tensors_and_loads_without_meter_state(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = Bigram()
    old_state_dict, model.meter = model.state_dict(), make_updated_meter()
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(old_state_dict)
    assert compute_meter_metrics(model.meter) == approx(compute_meter_metrics(make_updated_meter()))
    model.meter.reset()
    model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert compute_meter_metrics(model.meter) == approx(compute_meter_metrics(make_updated_meter()))
    model.meter.persistent(False)
    model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()})


def test_load_state_dict_restores_version_1_state():
    meter = PerplexityMeter(**ALL_OPTIONS | {"worst": 2})
    meter.load_state_dict(json.loads((ROOT / "tests" / "released" / "meter_state_1.json").read_text()))
    x, y = make_tokens(14)
    reference = PerplexityMeter(**ALL_OPTIONS | {"worst": 2})
    reference.update(make_logit_table()[x[:6]], y[:6], groups=torch.arange(6) % 2)
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(reference))
    assert [sequence[:7] for sequence in meter.worst()] == [approx(sequence[:7]) for sequence in reference.worst()]


def copy_by_state_dict(meter, tmp_path):
    torch.save(torch.nn.Sequential(meter).state_dict(), tmp_path / "state.pt")
    parent = torch.nn.Sequential(PerplexityMeter(**ALL_OPTIONS)).to(torch.bfloat16)
    parent.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    return parent[0]


def copy_by_merge(meter, tmp_path):
    other = PerplexityMeter(**ALL_OPTIONS)
    other.merge_state(meter)
    return other


@pytest.mark.parametrize(
    "copy_meter",
    [copy_by_state_dict, copy_by_merge, lambda m, _: copy.deepcopy(m), lambda m, _: pickle.loads(pickle.dumps(m))],
)
def test_copied_meter_continues_independently(copy_meter, tmp_path):
    first = make_updated_meter(slice(3))
    first.compute()
    first.update(make_logit_table()[X[3:6]], Y[3:6], groups=GROUPS[3:6])
    second = copy_meter(first, tmp_path)
    second.update(make_logit_table()[X[6:]], Y[6:], groups=GROUPS[6:])
    assert compute_meter_metrics(second) == approx(compute_meter_metrics(make_updated_meter()))
    assert [sequence.nll for sequence in second.worst()] == approx(
        [sequence.nll for sequence in make_updated_meter().worst()]
    )
    assert compute_meter_metrics(first) == approx(compute_meter_metrics(make_updated_meter(slice(6))))


def test_load_state_dict_omits_new_options_and_rejects_corrupt_state():
    state = make_updated_meter(interval=None).state_dict()
    meter = PerplexityMeter(**ALL_OPTIONS)
    meter.load_state_dict(state)
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(make_updated_meter(interval=None)))
    saved = make_updated_meter().export_state()
    corrupt_states = [{key: value for key, value in saved.items() if key != field} for field in saved]
    corrupt_states.append(saved | {"totals": saved["totals"] | {"epoch": {"all/": [-5.0, 2.0]}}})
    for corrupt_state in (*corrupt_states, state["_extra_state"][:-1]):
        with pytest.raises(ValueError, match="corrupt"):
            meter.load_state_dict({"_extra_state": corrupt_state})
    assert compute_meter_metrics(meter) == approx(compute_meter_metrics(make_updated_meter(interval=None)))


def test_worst_sorts_by_mean_nll_with_non_finite_first():
    meter, nll = PerplexityMeter(worst=3), torch.tensor([[1.0, 1.0], [9.0, 1.0], [2.0, 99.0], [4.0, 4.0]])
    mask, ids = torch.tensor([[1, 1], [1, 1], [1, 0], [1, 1]]), torch.arange(8).view(4, 2)
    meter.update(nll=nll, mask=mask, target=ids, groups=["a", "b", "c", "d"])
    with pytest.warns(PerplexityWarning, match=r"`ppl` is nan, for the first time, at step 1 \(batch 1, rank 0\)"):
        meter.update(nll=torch.tensor([[0.0], [math.nan]]), target=ids[:2, :1], groups=7)
    assert [sequence[:8] for sequence in meter.worst()] == [
        (1, 0, 1, 1, 7, 1, approx(math.nan), [2]),
        (0, 0, 0, 1, "b", 2, 5.0, [2, 3]),
        (0, 0, 0, 3, "d", 2, 4.0, [6, 7]),
    ]


def test_watch_supports_nested_meters():
    model, meters = Bigram(), [PerplexityMeter(), PerplexityMeter(ignore_index=3)]
    with meters[0].watch((X, Y)), meters[1].watch((X, Y)):
        -(model(X).log_softmax(-1).gather(-1, Y.clamp(min=0)[..., None])[..., 0] * (Y >= 0)).sum()
    for meter, target in zip(meters, (Y, Y.masked_fill(Y == 3, -100)), strict=True):
        assert compute_meter_metrics(meter)["ppl"] == approx(Perplexity()(make_logit_table()[X], target).item())


def test_rejected_first_batch_does_not_set_num_classes():
    meter, target = PerplexityMeter(token_bytes=[1, 1, 1]), torch.tensor([[1, 5]])
    with pytest.raises(ValueError, match="outside `token_bytes`"), meter.watch(target):
        torch.nn.functional.cross_entropy(torch.zeros(1, 8, 2), target)
    with meter.watch(target := target % 3):
        torch.nn.functional.cross_entropy(torch.zeros(1, 3, 2), target)
    assert meter.compute()["ppl"].item() == approx(3)


@pytest.mark.parametrize("shift", [False, True])
def test_update_accepts_soft_targets(shift):
    logits = torch.randn(2, 5, 11)
    probabilities = torch.randn(2, 5, 11).softmax(-1)
    meter = PerplexityMeter(shift=shift)
    meter.update(logits, probabilities)
    with pytest.raises(ValueError, match="must hold probabilities"):
        meter.update(logits, 2 * probabilities)
    log_probs = logits.double().log_softmax(-1)[:, : 5 - shift]
    assert meter.compute()["ce"] == approx(-(probabilities[:, shift:] * log_probs).sum(-1).mean().item())


def test_update_counts_positions_after_left_padding():
    nll = torch.tensor([[9.0, 9.0, 1.0, 2.0], [3.0, 4.0, 6.0, 7.0]])
    meter = PerplexityMeter(by_position=True)
    meter.update(nll=nll, attention_mask=torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]))
    metrics = meter.compute()
    assert [metrics[f"ce_position/{bucket}"] for bucket in ("1-1", "2-3", "4-7")] == [2, 4, 7]


def test_group_by_accepts_one_label_list_per_packed_row():
    ids = torch.randint(11, (2, 4))
    logits = torch.randn(2, 4, 11)
    batch = {"ids": ids, "position_ids": torch.tensor([[0, 1, 0, 1], [0, 1, 2, 3]]), "domain": [["a", "b"], ["a"]]}
    meter = PerplexityMeter(group_by="domain")
    with meter.watch(batch):
        torch.nn.functional.cross_entropy(logits.mT, ids)
    losses = -logits.double().log_softmax(-1).gather(-1, ids[..., None])
    assert meter.compute()["ce/b"] == approx(losses[0, 2:].mean().item())


def test_watch_with_loader_requires_batch_idx():
    with pytest.raises(ValueError, match="requires `batch_idx`"), PerplexityMeter().watch(torch.zeros(1), loader=[]):
        pass


def test_update_inside_func_transform_is_rejected():
    meter = PerplexityMeter()
    with pytest.raises(UnsupportedStepError, match=r"inside a `torch\.func` transform"):
        torch.func.functionalize(lambda nll: meter.update(nll=nll + 1))(torch.rand(2, 3))
