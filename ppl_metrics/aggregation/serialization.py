"""Serialization of totals and meter state.

The state consists of plain containers, which load with `weights_only=True`. A `state_dict` stores it as a JSON tensor.
"""

import contextlib
import math
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.aggregation.state_encoding import (
    MAX_ENTRIES,
    MAX_METRIC_BYTES,
    check_container,
    deserialize_metric_state,
    measure_metric_state,
    parse_state,
    serialize_metric_state,
)
from ppl_metrics.aggregation.totals import Totals, WorstSequence, select_worst
from ppl_metrics.utilities.compute import Sums, is_negative_sum
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import BATCH

METER_STATE_VERSION = 3

_WORST_FIELD_TYPES: dict[str, Any] = {  # the other fields are integers
    **dict.fromkeys(("group", "sample_id"), str | int | None),
    **dict.fromkeys(("nll", "baseline"), int | float),
    **dict.fromkeys(("target", "token_nll", "prompt"), list | None),
    "loader": str,
}

TotalsTable = dict[str, list[float]]


class MeterState(NamedTuple):
    """The part of a meter that a checkpoint stores."""

    summary: Summary
    is_complete: bool  # `summary` includes the local state of every rank
    step_count: int
    baseline: float | None


def serialize_totals(totals: Totals) -> TotalsTable:
    """Return the sums by key, with counts under "note/", invalid options under "lost/" and `max_batch_nll`."""
    table = {key: list(row) for key, row in totals.sums.items()}
    for name, count in totals.counts.items():
        table[f"note/{name}"] = [float(count)]
    for diagnostic in totals.diagnostics.values():
        if diagnostic.invalidates not in (None, BATCH):
            table[f"lost/{diagnostic.invalidates}"] = [1.0]
    if totals.max_batch_nll != -math.inf:
        table["max/batch"] = [totals.max_batch_nll]
    return table


def serialize_worst(worst: tuple[WorstSequence, ...], with_ids: bool) -> list[dict[str, Any]]:
    if not with_ids:
        worst = tuple(sequence._replace(target=None, token_nll=None, prompt=None) for sequence in worst)
    return [sequence._asdict() for sequence in worst[:MAX_ENTRIES]]


def deserialize_totals(table: Any) -> Totals:
    """Invert `serialize_totals`, ignoring unknown rows and columns. Raise TypeError or ValueError if malformed."""
    sums = {}
    counts = {}
    invalid_options = []
    max_batch_nll = -math.inf
    for key, saved_row in check_container("a table of totals", table, dict).items():
        kind, _, name = key.partition("/")
        if kind not in ("all", "loader", "group", "position", "unnamed", "note", "lost", "max"):
            continue
        row = _parse_row(key, saved_row[: len(Sums._fields)])
        count_index = 0 if kind in ("note", "lost") else 1
        if kind == "max":
            max_batch_nll = row[0]
        elif len(row) <= count_index or not math.isfinite(row[count_index]):
            raise ValueError(f"Expected a finite count in the row {reprlib.repr(key)}, but got {row!r}.")
        elif kind == "note":
            counts[name] = row[0]
        elif kind == "lost":
            invalid_options += [name] if row[0] else []
        else:
            sums[key] = Sums(*row)
    return Totals(sums, counts, max_batch_nll=max_batch_nll).invalidate_options(invalid_options)


def _parse_row(key: str, row: Any) -> list[float]:
    if not row or not all(isinstance(value, int | float) for value in row):
        raise ValueError(f"Expected a list of numbers in the row {reprlib.repr(key)}, but got {reprlib.repr(row)}.")
    if any(is_negative_sum(value) for value in row):
        raise ValueError(f"Expected non-negative sums in the row {reprlib.repr(key)}, but got {reprlib.repr(row)}.")
    return [float(value) for value in row]


def _deserialize_worst(records: Any, count: int) -> tuple[WorstSequence, ...]:
    """Return the top `count` of the saved records, ignoring unknown fields."""
    sequences = []
    for record in check_container("`worst`", records, list):
        check_container("a record of `worst`", record, dict)
        sequence = WorstSequence(**{name: record[name] for name in WorstSequence._fields if name in record})
        for name, value in sequence._asdict().items():
            if not isinstance(value, _WORST_FIELD_TYPES.get(name, int)):
                raise TypeError(f"A record of `worst` has the invalid `{name}` {reprlib.repr(value)}.")
        sequences.append(sequence)
    worst = select_worst(sequences, count)
    for sequence in worst:
        for values in (sequence.target, sequence.token_nll, sequence.prompt):
            if not all(isinstance(value, int | float) for value in values or ()):
                raise TypeError(f"Expected a list of numbers in a record of `worst`, but got {reprlib.repr(values)}.")
    return worst


def _serialize_metrics(totals: Totals, options: Options) -> dict[str, Any]:
    """Serialize the states of `metrics`, except those that would exceed `MAX_METRIC_BYTES` in total."""
    saved = {}
    byte_count = 0
    for name, state in totals.metric_states.items():
        metric = options.metrics[name]
        state_bytes = measure_metric_state(state)
        if byte_count + state_bytes <= MAX_METRIC_BYTES and not totals.is_invalid(metric.option_name):
            byte_count += state_bytes
            saved[name] = {"fingerprint": metric.fingerprint, "states": serialize_metric_state(state)}
    return saved


def _restore_metrics(totals: Totals, saved: Any, options: Options) -> Totals:
    """Add the saved states of `metrics` to `totals`, and invalidate each metric whose state lacks saved tokens."""
    check_container("`metrics`", saved, dict)
    states = {}
    diagnostics = []
    for metric in options.token_metrics:
        if metric.name in saved and saved[metric.name]["fingerprint"] == metric.fingerprint:
            states[metric.name] = deserialize_metric_state(saved[metric.name]["states"])
            if not metric.is_compatible(states[metric.name]):
                raise ValueError(f"The saved states of the metric {metric.name!r} differ from its registered states.")
        elif totals.overall.tokens and not totals.is_invalid(metric.option_name):
            reason = (
                "the checkpoint has no state for it. It is new, its class or settings changed, or the states of "
                f"`metrics` exceeded {MAX_METRIC_BYTES >> 20} MiB."
            )
            diagnostics.append(metric.make_diagnostic(reason))
    return replace(totals, metric_states=states).with_diagnostics(diagnostics)


@contextlib.contextmanager
def translate_load_errors(state: object, version: int) -> Iterator[None]:
    """Check the version of `state`, and convert errors raised while loading it into a descriptive ValueError."""
    saved_version = state.get("version") if isinstance(state, dict) else None
    if isinstance(saved_version, int) and saved_version > version:
        raise ValueError(
            f"The checkpoint contains ppl_metrics state of version {saved_version}, but this release supports "
            f"versions up to {version}. Upgrade ppl_metrics."
        )
    try:
        if saved_version not in range(1, version + 1):
            raise ValueError(f"Expected a version from 1 to {version}, but got {reprlib.repr(saved_version)}.")
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        reason = str(error)[:500].removesuffix(".")
        raise ValueError(
            f"The checkpoint's ppl_metrics state is corrupt ({type(error).__name__}: {reason}). "
            "Use another checkpoint, or delete that state from this one to reset the metrics."
        ) from None


def serialize_meter_state(state: MeterState, with_ids: bool) -> dict[str, Any]:
    summary = state.summary
    scopes = {"epoch": summary.epoch, "recent": summary.log_window, "run": summary.run}
    return {
        "version": METER_STATE_VERSION,
        "complete": state.is_complete,
        "options": [option for option in summary.options.enabled_options if option != "keep_sequences"],
        "counting": summary.options.accumulation_settings,
        "batches": state.step_count,
        "baseline": state.baseline,
        "totals": {scope: serialize_totals(totals) for scope, totals in scopes.items()},
        "worst": serialize_worst(summary.epoch.worst, with_ids),
        "metrics": _serialize_metrics(summary.epoch, summary.options),
    }


def deserialize_meter_state(state: Any, options: Options, is_strict: bool) -> MeterState:
    """Invert `serialize_meter_state`, and raise ValueError if `state` is corrupt.

    If its counting settings differ from `options`, raise if `is_strict`, and otherwise keep only the run totals.
    """
    with translate_load_errors(state, METER_STATE_VERSION):
        if state["version"] == 1:
            state = _upgrade_version_1(state)
        tables = state["totals"]
        worst = _deserialize_worst(state["worst"], options.worst)
        epoch = replace(deserialize_totals(tables["epoch"]), worst=worst, worst_limit=options.worst)
        epoch = _restore_metrics(epoch, state["metrics"] if state["version"] >= 3 else {}, options)
        Summary(options).add_totals(epoch)  # inconsistent counts must raise now, and not at the next sync
        log_window = deserialize_totals(tables["recent"])
        run = deserialize_totals(tables["run"])
        is_complete = bool(state["complete"])
        steps = int(state["batches"])
        baseline = None if state["baseline"] is None else float(state["baseline"])
        accumulation_settings = check_container("`counting`", state["counting"], dict)
        # An option that was enabled after the save has no sums for the saved tokens.
        saved_options = check_container("`options`", state["options"], list)
        new_options = {option for option in options.enabled_options if option not in saved_options}
    if is_strict:
        check_accumulation_settings("The saved state", accumulation_settings, options)
    elif _find_changed_settings(accumulation_settings, options):
        return MeterState(Summary(options, run=run), is_complete, steps, baseline=None)

    if epoch.overall.tokens:
        epoch = epoch.invalidate_options(new_options)
    if log_window.overall.tokens:
        log_window = log_window.invalidate_options(new_options | {"metrics"} if options.token_metrics else new_options)
    return MeterState(Summary(options, epoch, log_window, run), is_complete, steps, baseline)


def check_accumulation_settings(state_name: str, accumulation_settings: dict[str, Any], options: Options) -> None:
    if names := _find_changed_settings(accumulation_settings, options):
        raise ValueError(f"{state_name} was accumulated with a different `{names[0]}`. Use the same settings.")


def _find_changed_settings(accumulation_settings: dict[str, Any], options: Options) -> list[str]:
    return [
        name for name, value in options.accumulation_settings.items() if accumulation_settings.get(name, value) != value
    ]


def decode_state(state: Any) -> Any:
    """Parse a JSON tensor or string, and return state that consists of plain containers unchanged."""
    if not isinstance(state, Tensor | str):
        return state
    with translate_load_errors({"version": METER_STATE_VERSION}, METER_STATE_VERSION):
        return parse_state(state)


def _upgrade_version_1(state: dict[str, Any]) -> dict[str, Any]:
    table = check_container("a table of totals", state["totals"], dict)
    run = {key: row for key, row in table.items() if key == "all/"}
    return {
        **state,
        "complete": True,
        "counting": {},
        "baseline": None,
        "totals": {"epoch": table, "recent": {}, "run": run},
    }
