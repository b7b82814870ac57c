"""The validated options that the meter and the callback share."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

from ppl_metrics.utilities import checks
from ppl_metrics.utilities.compute import NATS_PER_UNIT

LabelSource = str | int | Callable[[Any], Any]
"""A key of the batch, or a function of the batch, that gives a label for each row, document or token."""


@dataclass(frozen=True, eq=False)
class Options:
    """What to measure in each step. `PerplexityMeter` documents the fields."""

    ignore_index: int | None
    shift: bool
    unit: checks.Unit
    token_bytes: Tensor | None
    group_by: LabelSource | None
    interval: float | None
    by_position: bool
    loss_call: int | None
    accuracy: bool
    entropy: bool
    worst: int
    sample_id: LabelSource | None
    keep_sequences: bool
    metrics: Mapping[str, Any]  # each a `UserMetric`, which this package layer cannot import

    def __post_init__(self) -> None:
        checks.check_selection(self.ignore_index, self.shift)
        checks.check_choice("unit", self.unit, *NATS_PER_UNIT)
        for name in ("by_position", "accuracy", "entropy", "keep_sequences"):
            checks.check_choice(name, getattr(self, name), False, True)
        for name, source in (("group_by", self.group_by), ("sample_id", self.sample_id)):
            is_valid = isinstance(source, str | int | None) or callable(source)
            check_argument(name, source, is_valid, "a key or a function")
        if self.interval is not None:
            check_interval(self.interval)
        if self.loss_call is not None:
            check_argument("loss_call", self.loss_call, _is_count(self.loss_call), "a non-negative integer")
        check_argument("worst", self.worst, _is_count(self.worst), "a non-negative number of sequences")

    @functools.cached_property
    def sequence_options(self) -> list[str]:
        """The enabled options that need each token's sequence index."""
        names = [name for name in ("interval", "by_position", "worst", "keep_sequences") if getattr(self, name)]
        if self.group_by is not None:
            names.insert(0, "group_by")
        if self.token_metrics:
            names.append("metrics")
        return names

    @functools.cached_property
    def token_metrics(self) -> list[Any]:
        """The values of `metrics` that every batch must update."""
        return [metric for metric in self.metrics.values() if metric.needs_tokens]

    @functools.cached_property
    def keeps_sequence_records(self) -> bool:
        """Whether per-sequence records are stored."""
        return self.worst > 0 or self.keep_sequences

    @functools.cached_property
    def logit_metrics(self) -> tuple[str, ...]:
        """The enabled options that need the logits."""
        return tuple(name for name in ("accuracy", "entropy") if getattr(self, name))

    @functools.cached_property
    def enabled_options(self) -> list[str]:
        """The enabled options that add metrics."""
        names = [*self.sequence_options, *self.logit_metrics]
        if self.token_bytes is not None:
            names.append("token_bytes")
        return names

    @functools.cached_property
    def ignores_token_id(self) -> bool:
        """Whether `ignore_index` is a token id. Negative targets are never scored, so they do not count."""
        return self.ignore_index is not None and self.ignore_index >= 0

    @functools.cached_property
    def needs_token_losses(self) -> bool:
        """Whether per-token NLLs are required, so that a batch's mean loss is insufficient."""
        return self.ignores_token_id or bool(self.enabled_options)

    @property
    def accumulation_settings(self) -> dict[str, int | None]:
        """The settings that define the sums. States that differ in any of them cannot be merged."""
        settings = {"ignore_index": self.ignore_index, "shift": self.shift, "loss_call": self.loss_call}
        if self.token_bytes is not None:
            settings["token_bytes"] = zlib.crc32(self.token_bytes.numpy().data)
        return {name: None if value is None else int(value) for name, value in settings.items()}


def check_argument(name: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"`{name}` must be {expected}, but got {value!r}.")


def check_interval(level: object) -> None:
    check_argument("interval", level, isinstance(level, float) and 0 < level < 1, "between 0 and 1, such as 0.95")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
