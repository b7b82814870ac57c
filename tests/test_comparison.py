"""The sequence file format and the paired comparison of two runs."""

import hashlib
import json
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback, PerplexityMeter, compare
from ppl_metrics.aggregation import sequence_file
from ppl_metrics.aggregation.sequence_file import SequenceRecord
from tests.support.helpers import ROOT, approx
from tests.support.models import (
    Bigram,
    compute_expected_metrics,
    compute_expected_nll,
    make_loader,
    make_logit_table,
    make_tokens,
    make_trainer,
)
from tests.support.prompts import collate_answers, make_questions

DATA = make_tokens(16)


def write_test_sequences(output_directory, data, scale=1.0, batch_size=4):
    module = Bigram()
    module.table.weight.data *= scale
    existing_paths = set(output_directory.glob("*"))
    make_trainer(PerplexityCallback(sequences_dir=output_directory)).test(
        module, make_loader(*data, batch_size=batch_size), verbose=False
    )
    (path,) = set(output_directory.glob("*")) - existing_paths
    return path


def test_compare_invariant_to_batch_size_order_and_padding(tmp_path):
    x, y = make_tokens(40, 12)
    y[:, :3] = x[:, :3].flip(1)  # long enough to be unique
    order, pad = torch.randperm(40), torch.nn.functional.pad
    a = write_test_sequences(tmp_path, (x, y))
    b = write_test_sequences(
        tmp_path, (pad(x[order], (2, 3)), pad(y[order], (2, 3), value=-100)), scale=0.5, batch_size=7
    )
    counts, log_probs = (y >= 0).sum(1).numpy(), (0.5 * make_logit_table()[x].double()).log_softmax(-1)
    differences = -(log_probs.gather(-1, y.clamp(min=0)[..., None])[..., 0] * (y >= 0)).sum(
        1
    ).numpy() - compute_expected_nll(x, y).sum(1)
    mean = differences.sum() / counts.sum()
    margin = 2.02269092 * (differences - mean * counts).std(ddof=1) / math.sqrt(40) / counts.mean()
    result = compare(a, str(b))
    assert result[:4] == approx((*np.exp([mean, mean - margin, mean + margin]), 40))
    assert re.fullmatch(
        r"b's perplexity is 0\.\d+ times a's \(95% interval .* over 40 sequences\), so b is better\.",
        str(result).splitlines()[0],
    )


def test_compare_rejects_mismatched_or_corrupt_files(tmp_path):
    x, y = DATA[0], DATA[0].flip(1)
    a, corrupt_path = write_test_sequences(tmp_path, (x, y)), tmp_path / "corrupt.jsonl"
    for data, message in (
        ((x[:9], y[:9]), "is a subset"),
        ((x, x), "no sequence in common"),
        ((x, torch.cat([x[:8], y[8:]])), "overlap only partially"),
    ):
        with pytest.raises(ValueError, match=message):
            compare(a, write_test_sequences(tmp_path, data))
    header, *lines = a.read_text().splitlines(keepends=True)
    for text, message in (
        (header + "".join(lines[:-1]), "incomplete"),
        (header + "".join(lines)[:-9], "line 17 is corrupt"),
        (header.replace('"version": 2', '"version": 3'), "Upgrade"),
        (header + "".join(lines).replace('"nll": ', '"nll": -', 1), "negative"),
        (header + "".join(lines).replace('"tokens": ', '"tokens": -', 1), "negative"),
        ("", "empty"),
    ):
        corrupt_path.write_text(text)
        with pytest.raises(ValueError, match=message):
            compare(a, corrupt_path)
    corrupt_path.write_bytes((a.read_text() + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert compare(a, corrupt_path)[:4] == (1, 1, 1, 16)


def test_sequence_file_format(tmp_path):
    path = write_test_sequences(tmp_path, (torch.tensor([[1, 2, 3]]), torch.tensor([[4, 5, -100]])))
    assert path.name == "test-step=0.jsonl"
    assert [json.loads(line) for line in path.read_text().splitlines()] == [
        {"format": "ppl_metrics sequences", "version": 2, "stage": "test", "step": 0, "sequences": 1},
        {
            "id": "4f6593cfcc06a270bf2bbce5",
            "tokens": 2,
            "nll": approx(compute_expected_nll(torch.tensor([1, 2]), torch.tensor([4, 5])).sum()),
            "group": None,
            "context": hashlib.blake2b(np.array([1, 2, 3], "<i8").tobytes(), digest_size=12).hexdigest(),
            "sample_id": None,
        },
    ]


@pytest.mark.parametrize("distinct_count", [40, 5])
def test_compare_confidence_interval_coverage(distinct_count, tmp_path):
    """Simulate sequences of varying length and difficulty, on which b's NLL is higher by 0.05 nats per token.

    With few distinct targets the sequences cannot be paired, and the interval may only be conservative.
    """
    generator, covered_count = np.random.default_rng(0), 0
    for _ in range(1000):
        sample_ids = np.arange(40) % distinct_count
        lengths, difficulty = generator.integers(4, 25, distinct_count)[sample_ids], generator.uniform(1, 3, 40)
        a = difficulty * lengths + generator.normal(0, 0.3 * lengths**0.5)
        b = (difficulty + generator.normal(0.05, 0.1, 40)) * lengths + generator.normal(0, 0.3 * lengths**0.5)
        paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
        for path, nll in zip(paths, (a, b), strict=True):
            lines = [SequenceRecord(str(i), int(n), x, None) for i, n, x in zip(sample_ids, lengths, nll, strict=True)]
            sequence_file.write_sequence_file(path, lines, stage=None, step=None)
        result = compare(*paths)
        covered_count += result.low < math.exp(0.05) < result.high
    assert 930 <= covered_count <= (970 if distinct_count == 40 else 1000)


def write_meter_sequences(path, samples, style="right", scale=1.0, batch_size=8, **options):
    meter = PerplexityMeter(keep_sequences=True, worst=1, **options)
    for start in range(0, len(samples), batch_size):
        batch, compute_logits_and_target = collate_answers(samples[start : start + batch_size], style)
        with meter.watch(batch):
            logits, target = compute_logits_and_target(batch, scale * make_logit_table())
            F.cross_entropy(logits.mT, target)
    meter.save_sequences(path)
    return meter


@pytest.mark.parametrize("style", ["right", "left", "no mask", "shifted", "packed", "encoder"])
def test_compare_pairs_short_answers_by_prompt(style):
    samples = make_questions()
    write_meter_sequences("a.jsonl", samples)
    meter = write_meter_sequences("b.jsonl", samples[::-1], style, scale=0.95, batch_size=7)
    last_prompt_ids, answer = (torch.stack([sample[index] for sample in samples]) for index in (-2, -1))
    differences = F.cross_entropy(
        0.95 * make_logit_table()[last_prompt_ids].double(), answer, reduction="none"
    ).numpy() - compute_expected_nll(last_prompt_ids, answer)
    margin = 1.97195654 * differences.std(ddof=1) / math.sqrt(200)
    assert compare("a.jsonl", "b.jsonl")[:4] == approx(
        (*np.exp(differences.mean() + np.array([0, -margin, margin])), 200)
    )
    (worst,) = meter.worst()
    assert worst.prompt + worst.target in [sample.tolist() for sample in samples]


def test_compare_rejects_different_prompts():
    samples = make_questions()
    write_meter_sequences("a.jsonl", samples)
    write_meter_sequences(
        "b.jsonl",
        [torch.cat([other[:-1], sample[-1:]]) for other, sample in zip(make_questions(seed=1), samples, strict=True)],
    )
    with pytest.raises(ValueError, match="200 sequences have different prompts"):
        compare("a.jsonl", "b.jsonl")


@pytest.mark.parametrize("groups_by_loader", [False, True])
def test_compare_per_group_results(groups_by_loader, tmp_path):
    x = torch.randint(11, (60, 6))
    y = torch.cat([make_logit_table()[x[:30]].argmax(-1), make_logit_table()[x[30:]].argmin(-1)])
    rows = list(zip(x, y, ["easy"] * 30 + ["hard"] * 30, range(60), strict=True))
    loaders = (
        {"easy": DataLoader(rows[:30], 8), "hard": DataLoader(rows[30:], 8)}
        if groups_by_loader
        else DataLoader(rows, 8)
    )
    for name, scale in (("a", 1.0), ("b", 1.2)):
        module, callback = (
            Bigram(),
            PerplexityCallback(sequences_dir=name, group_by=None if groups_by_loader else 2, sample_id=3),
        )
        module.table.weight.data *= scale
        (logged,) = [metrics for metrics in make_trainer(callback).validate(module, loaders, verbose=False) if metrics][
            :1
        ]
    assert logged["val_ppl_macro"] == approx(math.exp((logged["val_ce/easy"] + logged["val_ce/hard"]) / 2))

    result = compare("a/val-step=0.jsonl", tmp_path / "b/val-step=0.jsonl")
    assert result.groups["easy"].ratio == approx(
        logged["val_ppl/easy"] / compute_expected_metrics("", x[:30], y[:30])["_ppl"]
    )
    _, easy, hard, files = str(result).splitlines()
    assert re.fullmatch(r"  easy: .* 30 sequences\), so b is better\.", easy)
    assert hard.endswith("a is better.")
    assert files == f"a is a/val-step=0.jsonl, and b is {tmp_path / 'b/val-step=0.jsonl'}."
    assert [line.sample_id for line in sequence_file.read_sequence_file(tmp_path / "b/val-step=0.jsonl")] == list(
        range(60)
    )


def test_compare_released_file_with_current_format(tmp_path):
    released_path = ROOT / "tests" / "released" / "sequences_1.jsonl"
    lines = [
        line._replace(nll=0.9 * line.nll, context=line.id) for line in sequence_file.read_sequence_file(released_path)
    ]
    sequence_file.write_sequence_file(tmp_path / "new.jsonl", lines, stage="val", step=9)
    old_mean = sum(line.nll for line in lines) / 0.9 / sum(line.tokens for line in lines)
    result = compare(released_path, tmp_path / "new.jsonl")
    assert (result.ratio, result.sequences, sorted(result.groups)[:2]) == (
        approx(math.exp(-0.1 * old_mean)),
        14,
        [0, 1],
    )


@pytest.mark.parametrize("weights_only", [False, True])
def test_sequence_file_name_uses_checkpoint_step(weights_only, tmp_path):
    trainer = make_trainer()
    trainer.fit(Bigram(), make_loader(*DATA))
    trainer.save_checkpoint("run.ckpt", weights_only=weights_only)
    make_trainer(PerplexityCallback(sequences_dir="files")).validate(
        Bigram(), make_loader(*DATA), "run.ckpt", verbose=False
    )
    (path,) = (tmp_path / "files").iterdir()
    assert path.name == "val-step=4.jsonl"
    with pytest.raises(ValueError, match=r"^run.ckpt is not a UTF-8 sequence file[^.]*\.$"):
        compare("run.ckpt", path)
