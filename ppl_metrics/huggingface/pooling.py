"""The pooled metrics of a dict of evaluation datasets, which the Trainer evaluates one at a time."""

from dataclasses import replace

from ppl_metrics.aggregation.results import Summary


class PooledEvaluation:
    """Collects the summaries of the datasets `names`, whose key prefixes extend `prefix`."""

    def __init__(self, prefix: str, names: list[object]) -> None:
        self.prefix = prefix
        self._names = {f"{prefix}_{name}": str(name) for name in names}  # by `metric_key_prefix`
        self._summaries: dict[str, Summary] = {}  # by name

    def add_summary(self, prefix: str, summary: Summary) -> Summary | None:
        """Record the summary of the dataset with this key `prefix`. After the last one, return the pooled summary."""
        if prefix not in self._names:
            return None
        self._summaries[self._names[prefix]] = summary
        if len(self._summaries) < len(self._names):
            return None
        pooled = Summary(summary.options)
        for name, item in self._summaries.items():
            worst = tuple(sequence._replace(loader=name) for sequence in item.worst)
            # The other counts detect duplicates by the size of one dataset, so their sums would be meaningless.
            counts = {key: count for key, count in item.epoch.counts.items() if key.endswith("batches")}
            pooled = pooled.add_totals(replace(item.epoch, counts=counts, worst=worst, record_chunks=()))
        return pooled
