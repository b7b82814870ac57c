"""Metrics that a user might pass as `metrics`, and their float64 reference values."""

import math

import numpy as np
import torch
from torchmetrics import MaxMetric, Metric
from torchmetrics.utilities import dim_zero_cat

from ppl_metrics import BitsPerByte, CrossEntropy, Perplexity
from tests.support.helpers import compute_reference_nll
from tests.support.models import compute_expected_nll


class MaxNll(MaxMetric):
    def update(self, nll, mask):
        super().update(nll[mask])


class NllQuantiles(Metric):
    """Has a list state and a dict result, and takes no mask."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, nll):
        self.values.append(nll.flatten())

    def compute(self):
        values = dim_zero_cat(self.values)
        return {"median": values.quantile(0.5), "min": values.min(), "count": len(values)}


class DistinctTargets(Metric):
    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("counts", torch.zeros(50, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, target, mask):
        self.counts += target[mask].bincount(minlength=50)

    def compute(self):
        return (self.counts > 1).sum()


class OddPerplexity(Perplexity):
    def update(self, nll, target):
        super().update(nll=nll, target=target, mask=target % 2 == 1)


class FailingMetric(MaxNll):
    """Raises for the target 10."""

    def update(self, nll, target, mask):
        if (target == 10).any():
            raise RuntimeError("found target 10")
        super().update(nll, mask)


def make_metrics():
    return {
        "seq_ppl": Perplexity(average="sequence"),
        "bits": CrossEntropy(unit="bits"),
        "ce_without_3": CrossEntropy(ignore_index=3, shift=True),
        "bpb": BitsPerByte([1 + index % 3 for index in range(50)], ignore_index=None),
        "odd_ppl": OddPerplexity(),
        "max_nll": MaxNll(),
        "nll": NllQuantiles(),
        "distinct": DistinctTargets(),
    }


def compute_reference_values(nll_rows, target_rows, prefix=""):
    """Return the values of `make_metrics` for the scored NLLs and targets of each sequence."""
    nll, target = np.concatenate(nll_rows), np.concatenate(target_rows)
    values = {
        "ppl": math.exp(nll.mean()),
        "seq_ppl": math.exp(np.mean([row.mean() for row in nll_rows])),
        "bits": nll.mean() / math.log(2),
        "ce_without_3": nll[target != 3].mean(),
        "bpb": nll.sum() / math.log(2) / (1 + target % 3).sum(),
        "odd_ppl": math.exp(nll[target % 2 == 1].mean()),
        "max_nll": nll.max(),
        "nll_median": np.median(nll),
        "nll_min": nll.min(),
        "nll_count": len(nll),
        "distinct": (np.bincount(target) > 1).sum(),
    }
    return {prefix + key: float(value) for key, value in values.items()}


def compute_bigram_values(x, y, prefix=""):
    rows = list(zip(compute_expected_nll(x, y), y.numpy(), strict=True))
    return compute_reference_values(
        [nll[ids != -100] for nll, ids in rows], [ids[ids != -100] for _, ids in rows], prefix
    )


def compute_causal_model_values(model, samples, prefix=""):
    """Score one unpadded sample at a time with a Hugging Face model."""
    nll_rows, target_rows = [], []
    for sample in samples:
        labels = torch.tensor(sample["labels"][1:])
        logits = model.eval()(torch.tensor([sample["input_ids"]])).logits[0, :-1]
        nll_rows.append(compute_reference_nll(logits, labels)[labels != -100])
        target_rows.append(labels[labels != -100].numpy())
    return compute_reference_values(nll_rows, target_rows, prefix)
