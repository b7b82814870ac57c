"""The validated arguments of `PerplexityCallback`."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppl_metrics.meter import PerplexityMeter
from ppl_metrics.utilities import checks
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.config import Options, check_argument
from ppl_metrics.utilities.metric_names import sanitize_key

STEP_NAMES: dict[Stage, str] = {"train": "training_step", "val": "validation_step", "test": "test_step"}
DEFAULT_KEY_FORMAT = "{stage}_{name}"


@dataclass(frozen=True, eq=False)
class CallbackConfig:
    """The callback's configuration. `PerplexityCallback` documents the fields."""

    meter_options: dict[str, Any]
    explicit_stages: tuple[Stage, ...] | None
    watch: bool
    extract: Callable[[Any, Any], Any] | None
    prefix: str
    key_format: str
    prog_bar: bool
    decode: Callable[[list[int]], str] | None
    sequences_dir: Path | None

    def __post_init__(self) -> None:
        for stage in self.stages:
            checks.check_choice("stages", stage, *STEP_NAMES)
        checks.check_choice("watch", self.watch, False, True)
        checks.check_choice("prog_bar", self.prog_bar, False, True)
        check_argument("prefix", self.prefix, isinstance(self.prefix, str), "a string")
        expected_format = (
            'a string with "{stage}" and "{name}" once each, and otherwise only ASCII letters, digits and "_-./"'
        )
        check_argument("key_format", self.key_format, _is_key_format(self.key_format), expected_format)
        is_valid_extract = self.extract is None or callable(self.extract)
        check_argument("extract", self.extract, is_valid_extract, "a function of (outputs, batch)")
        is_valid_decode = (self.options.worst > 0 and callable(self.decode)) or self.decode is None
        check_argument("decode", self.decode, is_valid_decode, "a function of token IDs, passed together with `worst`")

    @functools.cached_property
    def options(self) -> Options:
        return self.create_meter("train", is_distributed=False).options

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(STEP_NAMES) if self.explicit_stages is None else self.explicit_stages

    @functools.cached_property
    def name(self) -> str:
        """A name that is unique among the callbacks of a Trainer."""
        arguments = [f"prefix={self.prefix!r}"]
        if "train" not in self.stages:
            arguments.append(f"stages={self.stages}")
        if self.key_format != DEFAULT_KEY_FORMAT:
            arguments.append(f"key_format={self.key_format!r}")
        return f"PerplexityCallback({', '.join(arguments)})"

    def format_key(self, stage: str, name: str = "ppl") -> str:
        """Return the logged key of a metric such as "ppl" or "ppl/wiki". A group name stays at the end."""
        metric, slash, group = name.partition("/")
        return self.prefix + sanitize_key(self.key_format.format(stage=stage, name=metric) + slash + group)

    def create_meter(self, stage: Stage, is_distributed: bool) -> PerplexityMeter:
        """Create a meter. A single-process Trainer must not sync, even if an earlier run left a process group."""
        keep_sequences = stage != "train" and self.sequences_dir is not None
        return PerplexityMeter(
            **self.meter_options, keep_sequences=keep_sequences, stage=stage, sync_on_compute=is_distributed
        )


def _is_key_format(key_format: object) -> bool:
    """Accept only formats whose keys are distinct, and valid in every logger."""
    if not isinstance(key_format, str) or key_format.count("{stage}") != 1 or key_format.count("{name}") != 1:
        return False
    key = key_format.replace("{stage}", "val").replace("{name}", "ppl")
    return re.fullmatch(r"[\w-]+([/.][\w-]+)*", key, re.ASCII) is not None
