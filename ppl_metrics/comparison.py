"""The paired comparison of two runs over the same text."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, override

import torch

from ppl_metrics.aggregation.sequence_file import SequenceRecord, read_sequence_file
from ppl_metrics.utilities.compute import compute_margin_of_error
from ppl_metrics.utilities.config import check_interval
from ppl_metrics.utilities.metric_names import sanitize_key

__all__ = ["Comparison", "compare"]


class Comparison(NamedTuple):
    """The ratio of run b's perplexity to run a's, with a paired confidence interval. Print it for a summary.

    Attributes:
        ratio: b's perplexity divided by a's.
        low: The lower bound of the confidence interval.
        high: The upper bound.
        sequences: The number of paired sequences.
        interval: The confidence level.
        a: The path of the first file.
        b: The path of the second file.
        groups: The comparison of each group that has the same sequences in both files.

    >>> print(Comparison(ratio=0.9, low=0.88, high=0.92, sequences=200, interval=0.95))
    b's perplexity is 0.9000 times a's (95% interval 0.8800 to 0.9200, paired over 200 sequences), so b is better.
    """

    ratio: float
    low: float
    high: float
    sequences: int
    interval: float
    a: str = ""
    b: str = ""
    groups: Mapping[str | int, "Comparison"] = {}

    @override
    def __str__(self) -> str:
        lines = [self._format_summary()]
        lines += [f"  {sanitize_key(str(name))}: {group._format_summary()}" for name, group in self.groups.items()]
        if self.a:
            lines.append(f"a is {self.a}, and b is {self.b}.")
        return "\n".join(lines)

    def _format_summary(self) -> str:
        if self.high < 1:
            conclusion = "b is better"
        elif self.low > 1:
            conclusion = "a is better"
        else:
            conclusion = "neither is shown to be better"
        return (
            f"b's perplexity is {self.ratio:.4f} times a's ({100 * self.interval:g}% interval {self.low:.4f} to "
            f"{self.high:.4f}, paired over {self.sequences:,} sequences), so {conclusion}."
        )


class _SampleKey(NamedTuple):
    """The key that pairs the sequences of two files."""

    id: str
    tokens: int
    context: str | None


_NllBySample = dict[_SampleKey, list[float]]  # a sample may occur several times


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str], interval: float = 0.95) -> Comparison:
    """Compare two runs over the same text, from the files that `sequences_dir` or `save_sequences` wrote.

    Example::

        result = compare("before/val-step=0.jsonl", "after/val-step=500.jsonl")
        if result.high < 1 and result.groups["code"].high < 1:
            print("b is better, on code too")

    Args:
        a: The sequence file of the baseline run.
        b: The sequence file of the other run.
        interval: The confidence level, between 0 and 1.

    Returns:
        The ratio of b's perplexity to a's, overall and per group.

    Raises:
        ValueError: If a file is invalid, or if the files do not contain the same samples.
    """
    check_interval(interval)
    records_a = read_sequence_file(Path(a))
    records_b = read_sequence_file(Path(b))
    _check_same_targets(records_a, records_b, a, b)

    has_contexts = all(record.context is not None for record in records_a + records_b)
    nll_a = _index_by_sample(records_a, has_contexts)
    nll_b = _index_by_sample(records_b, has_contexts)
    if not _have_same_samples(nll_a, nll_b):
        mismatch_count = len(records_a) - _count_common(nll_a, nll_b)
        raise ValueError(
            f"{a} and {b} score the same tokens, but {mismatch_count:,} sequences have different prompts or inputs, "
            "so they cannot be paired. If they differ only in padding, add an `attention_mask` to the batch, or pass "
            "the padding id as `ignore_index`."
        )

    overall = _compare_paired(nll_a, nll_b, interval)._replace(a=os.fspath(a), b=os.fspath(b))
    groups_b = _split_by_group(records_b)
    groups = {}
    for name, group_a in _split_by_group(records_a).items():
        nll_a = _index_by_sample(group_a, has_contexts)
        nll_b = _index_by_sample(groups_b.get(name, []), has_contexts)
        if _have_same_samples(nll_a, nll_b):
            groups[name] = _compare_paired(nll_a, nll_b, interval)._replace(a=overall.a, b=overall.b)
    return overall._replace(groups=groups)


def _compare_paired(nll_a: _NllBySample, nll_b: _NllBySample, interval: float) -> Comparison:
    rows = []
    unpaired_residuals = 0.0
    for sample, values_a in nll_a.items():
        values_b = nll_b[sample]
        mean_difference = (math.fsum(values_b) - math.fsum(values_a)) / len(values_a)
        rows.append((len(values_a), sample.tokens, mean_difference))
        # Duplicates of a sample are indistinguishable, so their variance is treated as unpaired.
        unpaired_residuals += _sum_squared_deviations(values_a) + _sum_squared_deviations(values_b)

    duplicate_counts, tokens, difference = torch.tensor(rows, dtype=torch.float64, device="cpu").T  # each [samples]
    total_tokens = duplicate_counts @ tokens
    mean = duplicate_counts @ difference / total_tokens
    squared_residuals = duplicate_counts @ (difference - mean * tokens).square() + unpaired_residuals
    margin = compute_margin_of_error(squared_residuals, duplicate_counts.sum(), total_tokens, interval)
    ratio, low, high = torch.stack([mean, mean - margin, mean + margin]).exp().tolist()
    return Comparison(ratio=ratio, low=low, high=high, sequences=int(duplicate_counts.sum()), interval=interval)


def _index_by_sample(records: list[SequenceRecord], has_contexts: bool) -> _NllBySample:
    nll = defaultdict(list)
    for record in records:
        nll[_SampleKey(record.id, record.tokens, record.context if has_contexts else None)].append(record.nll)
    return nll


def _split_by_group(records: list[SequenceRecord]) -> dict[str | int, list[SequenceRecord]]:
    groups = defaultdict(list)
    for record in records:
        if record.group is not None:
            groups[record.group].append(record)
    return groups


def _count_common(nll_a: _NllBySample, nll_b: _NllBySample) -> int:
    return sum(min(len(nll), len(nll_b.get(sample, []))) for sample, nll in nll_a.items())


def _have_same_samples(nll_a: _NllBySample, nll_b: _NllBySample) -> bool:
    return _count_common(nll_a, nll_b) == sum(map(len, nll_a.values())) == sum(map(len, nll_b.values()))


def _check_same_targets(records_a: list[SequenceRecord], records_b: list[SequenceRecord], a: object, b: object) -> None:
    common_count = _count_common(*(_index_by_sample(records, has_contexts=False) for records in (records_a, records_b)))
    if common_count == len(records_a) == len(records_b):
        return
    if common_count == min(len(records_a), len(records_b)):
        cause = "One is a subset of the other. Check `limit_val_batches`, `drop_last` and any duplicate-sample warning."
    elif common_count:
        cause = "They overlap only partially. Check the data, its truncation and any random masking."
    else:
        cause = "They have no sequence in common, so the texts, the tokenizers or the scored tokens differ."
    raise ValueError(
        f"Cannot pair the {len(records_a):,} sequences of {a} with the {len(records_b):,} sequences of {b}. {cause}"
    )


def _sum_squared_deviations(values: list[float]) -> float:
    mean = math.fsum(values) / len(values)
    return math.fsum((value - mean) ** 2 for value in values)
