"""The keys that `PerplexityTrainer` adds to the Trainer's logs, and the one among them that selects the best model."""

import math
import re
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import BATCH, Diagnostic

_BUILTIN_NAME = re.compile(r"(ppl|ce|bpb|ppl_low|ppl_high|ppl_macro|ce_position|accuracy|entropy)(?:_exact)?([/.].*)?")
_REQUIRED_OPTIONS = {
    "bpb": "token_bytes",
    "ppl_low": "interval",
    "ppl_high": "interval",
    "ppl_macro": "group_by",
    "ce_position": "by_position",
    "accuracy": "accuracy",
    "entropy": "entropy",
}


class MetricSpec(NamedTuple):
    """The properties of one of the meter's metrics."""

    is_lower_better: bool
    dependencies: frozenset[str]  # the values of `Diagnostic.invalidates` that invalidate it
    missing_options: tuple[str, ...] = ()  # the options that it requires, but that are disabled

    def find_failure(self, summary: Summary) -> Diagnostic | None:
        """Return the diagnostic that explains why `summary` has no value for this metric, if there is one."""
        diagnostics = [summary.failure, *summary.epoch.diagnostics.values()]
        return next((item for item in diagnostics if item and item.invalidates in self.dependencies), None)


def find_metric_spec(name: str, options: Options) -> MetricSpec | None:
    """Return the properties of the metric `name`, such as "ppl/wiki", or None if it is not one of the meter's."""
    for metric in options.metrics.values():
        if name.removesuffix("_exact") in metric.keys:
            dependencies = ["metrics", metric.option_name] if metric.needs_tokens else []
            return MetricSpec(metric.higher_is_better is False, frozenset([BATCH, *dependencies]))
    match = _BUILTIN_NAME.fullmatch(name)
    if match is None:
        return None
    stem, suffix = match.groups()
    required = [_REQUIRED_OPTIONS[stem]] if stem in _REQUIRED_OPTIONS else []
    if suffix and suffix != "_exact" and stem != "ce_position":
        required.append("group_by")
    missing = tuple(option for option in required if option not in options.enabled_options)
    if stem in ("accuracy", "entropy"):  # other trainers log these names too
        return None if missing else MetricSpec(False, frozenset([BATCH, *required]))
    return MetricSpec(True, frozenset([BATCH, *required]), missing)


@dataclass
class LogWriter:
    """Adds metrics to the Trainer's logs. If other code writes the same key, the metric gets the suffix "_exact".

    Subclasses and callbacks may write before or after `add_metrics`, so `restore_overwritten` runs after each of them.
    """

    on_collision: Callable[[str], None]
    added_keys: set[str] = field(default_factory=set)
    _values: dict[str, float] = field(default_factory=dict)  # the latest value of each key, without the suffix
    _colliding_keys: set[str] = field(default_factory=set)

    def add_metrics(self, logs: MutableMapping[str, Any], metrics: dict[str, float]) -> None:
        """Add `metrics` to `logs`, and leave the existing entries unchanged."""
        self._values |= metrics
        for key, value in metrics.items():
            if key in logs or key in self._colliding_keys:
                self._add_suffixed(logs, key)
            if key not in logs:
                logs[key] = value
                self.added_keys.add(key)

    def restore_overwritten(self, logs: MutableMapping[str, Any]) -> None:
        """Add the suffixed key of each metric whose key has another value in `logs`."""
        for key in [key for key in self._values if key in logs]:
            if not _is_same_value(logs[key], self._values[key]):
                self.added_keys.discard(key)
                self._add_suffixed(logs, key)

    def discard_values(self) -> None:
        """Discard the latest values, which are outdated."""
        self._values.clear()

    def _add_suffixed(self, logs: MutableMapping[str, Any], key: str) -> None:
        logs.setdefault(f"{key}_exact", self._values[key])
        self.added_keys.add(f"{key}_exact")
        if key not in self._colliding_keys:
            self._colliding_keys.add(key)
            self.on_collision(key)


def _is_same_value(logged: object, value: float) -> bool:
    """Return whether `logged` is `value`, which a `log` override may have rounded."""
    if not isinstance(logged, int | float):
        return False
    if math.isnan(value):
        return math.isnan(logged)
    return logged == value or any(logged == round(value, digits) for digits in range(2, 10))
