"""The limits of saved state, its unknown fields, and the files of the previous release."""

import copy
import json
import math
import tracemalloc

import pytest
import torch

from ppl_metrics import PerplexityCallback, PerplexityMeter, compare
from ppl_metrics.aggregation.sequence_file import read_sequence_file
from ppl_metrics.aggregation.state_encoding import MAX_ENTRIES, MAX_JSON_BYTES, encode_state
from tests.support.helpers import ROOT, approx
from tests.support.models import assert_logged, compute_expected_nll, make_tokens
from tests.support.user_metrics import MaxNll

RELEASED = ROOT / "tests" / "released"
OPTIONS = {
    "interval": 0.9,
    "by_position": True,
    "token_bytes": range(11),
    "accuracy": True,
    "entropy": True,
    "worst": 2,
}


def to_state_dict(data):
    return {"_extra_state": torch.frombuffer(bytearray(data), dtype=torch.uint8)}


def make_meter():
    meter = PerplexityMeter(worst=2, metrics={"max_nll": MaxNll()})
    meter.update(nll=torch.tensor([[1.0, 3.0]]), groups=['\\"' + "[{," * 40 + "\\"])
    return meter


def make_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_meter_state_version_2_loads():
    data = (RELEASED / "meter_state_2.json").read_bytes()
    meter = PerplexityMeter(**OPTIONS)
    meter.load_state_dict(to_state_dict(data))
    assert meter.export_state() == json.loads(data) | {"version": 3, "metrics": {}}
    x, y = (tensor[:6] for tensor in make_tokens(14))
    assert_logged(meter.compute(), {"ce": compute_expected_nll(x, y).sum() / (y != -100).sum().item()})


def test_sequence_file_version_2_loads():
    path = RELEASED / "sequences_2.jsonl"
    records = list(read_sequence_file(path))
    assert [record._asdict() for record in records] == list(map(json.loads, path.read_text().splitlines()[1:]))
    assert [record.nll for record in records] == approx(compute_expected_nll(*make_tokens(14)).sum(1).tolist())
    assert compare(path, path) is not None


@pytest.mark.parametrize(
    ("make_data", "pattern"),
    [
        (lambda: b"[" * 200_000, "32 levels of nesting"),
        (lambda: b'{"a":' * 33 + b"0" + b"}" * 33, "32 levels of nesting"),
        (lambda: b"[" + b"[]," * 1_000_000 + b"[]]", "2,000,000 commas and brackets"),
        (lambda: b'""' * 2_000_001, "2,000,000 strings"),
        (lambda: ('["\u2200",' + "[" * 200_000).encode("utf-16"), "corrupt"),
        (lambda: b"9" * 100_000, "corrupt"),
    ],
)
def test_json_past_limit_rejected_in_bounded_memory(make_data, pattern):
    meter, state = make_meter(), to_state_dict(make_data())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=pattern):
            meter.load_state_dict(state)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 << 20
    assert meter.compute()["tokens"] == 2


def test_json_string_has_same_limits():
    meter = make_meter()
    meter.import_state(json.dumps(meter.export_state()))
    with pytest.raises(ValueError, match="32 levels of nesting"):
        meter.import_state("[" * 200_000)
    assert meter.compute()["max_nll"] == 3


def test_oversized_tensor_rejected_before_copy():
    with pytest.raises(ValueError, match="at most 134,217,728 bytes"):
        make_meter().load_state_dict({"_extra_state": torch.zeros(1, dtype=torch.uint8).expand(MAX_JSON_BYTES << 12)})


def iterate_paths(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from iterate_paths(item, (*path, key))


def replace_at(state, path, value):
    parent = state = copy.deepcopy(state)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return state


@pytest.mark.filterwarnings("ignore::ppl_metrics.PerplexityWarning")
def test_any_invalid_field_rejected_with_short_message_or_harmless():
    saved, meter = make_meter().export_state(), make_meter()
    for path in iterate_paths(saved):
        for value in (make_nested_list(5000), 10**400, "x" * 10_000, None):
            try:
                meter.import_state(replace_at(saved, path, value))
            except ValueError as error:
                assert len(str(error)) < 1000, path  # noqa: PT017
            else:
                meter.update(nll=torch.ones(1, 2))
                assert meter.compute()["tokens"] >= 2, path


@pytest.mark.parametrize("version", [2, 3])
def test_callback_state_past_limit_rejected(version):
    saved = json.loads((RELEASED / f"callback_state_{version}.json").read_text())
    callback = PerplexityCallback(**OPTIONS)
    for path, value, pattern in [
        (("worst",), saved["worst"][:1] * (MAX_ENTRIES + 1), "at most 50,000"),
        (("totals", "train"), {f"group/{index}": [1.0, 1.0] for index in range(MAX_ENTRIES + 1)}, "at most 50,000"),
        (("worst", 0, "target"), make_nested_list(5000), "corrupt"),
        (("totals", "run", "all/"), make_nested_list(5000), "corrupt"),
        (("epoch_batches",), math.inf, "corrupt"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            callback.load_state_dict(replace_at(saved, path, value))


def add_unknown_fields(state):
    state = copy.deepcopy(state)
    unknown = {"future": {"nested": ["value"]}}
    for table in state["totals"].values():
        table["all/"].append("future")
        table |= unknown | {"future/row": None}
    for mapping in (state, state["totals"], *state["worst"], *state.get("metrics", {}).values()):
        mapping |= unknown
    return state


def test_unknown_fields_ignored():
    saved, meter = make_meter().export_state(), make_meter()
    meter.import_state(saved)
    expected = meter.export_state()
    meter.load_state_dict({"_extra_state": encode_state(add_unknown_fields(saved))})
    assert meter.export_state() == expected

    saved = json.loads((RELEASED / "callback_state_3.json").read_text())
    callback = PerplexityCallback(group_by=2, decode=str, **OPTIONS)
    callback.load_state_dict(add_unknown_fields(saved))
    assert callback.state_dict() == saved | {"version": 4, "metrics": {}}
