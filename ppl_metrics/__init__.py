"""Exact, distributed-safe perplexity for PyTorch and Lightning."""

import importlib
from typing import TYPE_CHECKING

from ppl_metrics import functional
from ppl_metrics.comparison import compare
from ppl_metrics.data.sliding_windows import SlidingWindows
from ppl_metrics.data.token_bytes import token_byte_lengths
from ppl_metrics.metrics import BitsPerByte, CrossEntropy, Entropy, Perplexity
from ppl_metrics.utilities.exceptions import PerplexityWarning, UnsupportedStepError

if TYPE_CHECKING:
    from ppl_metrics.lightning import PerplexityCallback
    from ppl_metrics.meter import PerplexityMeter
else:

    def __getattr__(name):
        # Lightning takes seconds to import, and the metric classes need neither it nor the tracer.
        module_name = {"PerplexityCallback": "lightning", "PerplexityMeter": "meter"}.get(name)
        if module_name is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)


__all__ = [
    "BitsPerByte",
    "CrossEntropy",
    "Entropy",
    "Perplexity",
    "PerplexityCallback",
    "PerplexityMeter",
    "PerplexityWarning",
    "SlidingWindows",
    "UnsupportedStepError",
    "compare",
    "functional",
    "token_byte_lengths",
]
