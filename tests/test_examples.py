"""Run the example scripts as subprocesses, with small inputs."""

import math
import re
import runpy

import pytest
import torch

from tests.support import helpers
from tests.support.helpers import ROOT, approx, compute_reference_nll, train_byte_level_tokenizer
from tests.support.models import read_scalars

EXAMPLES = ROOT / "examples"
TEXT = "\n\n".join(f"第{number}段落です。\nParagraph {number * 7919}." for number in range(80))


def run_python(*arguments, **options):
    """Run Python under an ASCII locale, which is the default on many clusters."""
    return helpers.run_python(*arguments, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0", **options)


def parse_numbers(output, prefix):
    line = next(line for line in output.splitlines() if line.strip().startswith(prefix))
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", line)]


def test_train_bytes_learns_and_identifies_corrupt_shard():
    output = run_python(EXAMPLES / "train_bytes.py", "--steps=60")
    scalars = read_scalars("lightning_logs/version_0")
    for key in ("val_ppl", "val_ppl/prose", "val_ppl/python"):
        assert scalars[key][-1][1] < 0.95 * scalars[key][0][1] < 100
    assert parse_numbers(output, "val_ppl  ") == [approx(scalars["val_ppl"][-1][1], 1e-3)]
    assert "come from shard prose-0009. The corrupt shard is prose-0009." in output
    assert "tensorboard --logdir lightning_logs" in output


def test_train_bytes_normalizes_newlines_and_deduplicates_paragraphs(tmp_path):
    (tmp_path / "plain.txt").write_bytes(TEXT.encode())
    (tmp_path / "windows.txt").write_bytes(f"{TEXT}\n\n{TEXT}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "other.txt").write_bytes(TEXT.encode("shift-jis"))
    demo = runpy.run_path(EXAMPLES / "train_bytes.py")
    windows = [
        demo["make_windows"](demo["load_texts"](tmp_path / name)["text"]) for name in ("plain.txt", "windows.txt")
    ]
    assert torch.equal(*windows)
    with pytest.raises(SystemExit, match="as UTF-8"):
        demo["load_texts"](tmp_path / "other.txt")
    output = run_python(EXAMPLES / "train_bytes.py", "--steps=6", "--text=windows.txt")
    assert 1 < parse_numbers(output, "val_ppl  ")[0] < 300


def test_markov_matches_theoretical_values(tmp_path):
    output = run_python(EXAMPLES / "markov.py", "--length=30000")
    assert parse_numbers(output, "validation perplexity") == [approx(2**1.75, 3e-3), approx(2**1.75, 1e-4)]
    exact, *estimates = parse_numbers(output, "Ergodic")
    assert estimates == pytest.approx([exact] * 6, abs=0.02)
    exact, *estimates = parse_numbers(output, "A mixture")
    assert min(abs(estimate - exact) for estimate in estimates) > 0.35
    assert (tmp_path / "markov.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_text_matches_reference(tmp_path):
    hf = pytest.importorskip("transformers")
    tokenizer = train_byte_level_tokenizer(TEXT)
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    ).eval()
    for component in (tokenizer, model):
        component.save_pretrained("tiny")
    text = "A " + TEXT[:150]
    (tmp_path / "text.txt").write_bytes(text.encode())
    ids = torch.tensor(tokenizer(text)["input_ids"])
    # Target t is predicted from the start of the first window that contains it.
    starts = [max(0, math.ceil((t - 16) / 6)) * 6 for t in range(1, len(ids))]
    nll = sum(
        compute_reference_nll(model(ids[None, offset:t]).logits[0, -1], ids[t]) for t, offset in enumerate(starts, 1)
    )
    output = run_python(EXAMPLES / "evaluate_text.py", "text.txt", "--model=tiny", "--size=16", "--stride=6")
    ppl, bits_per_byte, target_count = parse_numbers(output, "perplexity")
    assert (ppl, target_count) == (approx(math.exp(nll / len(starts))), len(starts))
    assert bits_per_byte == approx(nll / math.log(2) / (len(text.encode()) - 1), 1e-4)


def test_fabric_loop_on_two_ranks():
    output = run_python(EXAMPLES / "fabric_loop.py", "--devices=2")
    before, after = parse_numbers(output, "before"), parse_numbers(output, "after")
    assert (before[1], after[1]) == (101 * 15, 101 * 15)
    assert 2 <= after[0] < 2.1 < 10 < before[0]


def test_finetune_distilgpt2_reduces_perplexity():
    hf = pytest.importorskip("transformers")
    tokenizer = train_byte_level_tokenizer(TEXT)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=1, n_head=1))
    for component in (tokenizer, model):
        component.save_pretrained("tiny")
    before, after = parse_numbers(run_python(EXAMPLES / "finetune_distilgpt2.py", "--model=tiny"), "eval_ppl/code")
    assert after < before < 2 * len(tokenizer)


def test_loss_exp_depends_on_batch_size_unlike_perplexity():
    hf = pytest.importorskip("transformers")
    tokenizer = train_byte_level_tokenizer(TEXT)
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    for component in (tokenizer, hf.GPT2LMHeadModel(config)):
        component.save_pretrained("tiny")
    output = run_python(EXAMPLES / "loss_exp.py", "--model=tiny")
    _, naive_unbatched, exact_unbatched = parse_numbers(output, "batch size 1:")
    _, naive_batched, exact_batched = parse_numbers(output, "batch size 16:")
    assert exact_unbatched == exact_batched
    assert naive_unbatched > naive_batched
