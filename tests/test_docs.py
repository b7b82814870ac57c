"""Check the manual: its code blocks run, its links resolve, and its quotations match the emitted messages."""

import logging
import re
import shlex
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from ppl_metrics import PerplexityCallback, PerplexityMeter, UnsupportedStepError, compare
from tests.support.helpers import ROOT, run_python
from tests.support.models import Bigram, compute_mean_loss, make_loader, make_shifted_step, make_trainer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE_DIRECTORY = ROOT / "docs" / "guide"


def find_code_blocks(text):
    """Return (language, content) for each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_quotations(page):
    """Return the quoted strings in the first column of the page's tables."""
    cells = re.findall(r'^\| "(.*?)" \|', page.read_text(encoding="utf-8"), re.MULTILINE)
    return [quotation for cell in cells for quotation in cell.split('", "')]


def normalize_message(message):
    """Remove the differences that the manual may introduce: call sites and line wrapping."""
    return " ".join(re.sub(r" at \S.*?:\d+", " at CALL_SITE", message).split())


def run_yaml(block, monkeypatch):
    from pytorch_lightning.cli import LightningCLI
    from pytorch_lightning.demos.boring_classes import BoringModel

    with open("page.yaml", "w") as config:
        config.write(block)
    monkeypatch.setattr(sys, "argv", ["cli", "--config", "page.yaml"])
    assert "PerplexityCallback" in repr(LightningCLI(BoringModel, run=False).trainer.callbacks)


def run_shell(block):
    """Dry-run the commands, because one of them runs this suite."""
    for program, *arguments in (shlex.split(line, comments=True) for line in block.splitlines()):
        if program == "pip":
            assert "Would install ppl" in run_python("-m", "pip", *arguments, "--dry-run", "--no-deps", "-I", cwd=ROOT)
        else:
            assert program == "make"
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, monkeypatch, caplog):
    caplog.set_level(logging.NOTSET, "ppl_metrics")  # restores the level, which one page changes
    text, namespace = page.read_text(encoding="utf-8"), {}
    runners = {
        "python": lambda block: exec(block, namespace),
        "yaml": lambda block: run_yaml(block, monkeypatch),
        "sh": run_shell,
        "text": lambda block: None,  # output and diagrams
    }
    for language, block in find_code_blocks(text):
        runners[language](block)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), (path, anchor)


def compute_nll(module, x, y):
    return F.cross_entropy(module(x).transpose(1, 2), y, reduction="none")


def compute_compiled_loss(module, x, y):
    # Dynamo does not trace the loss call of a module that the compiled code constructs.
    return torch.compile(lambda: torch.nn.CrossEntropyLoss()(module(x).transpose(1, 2), y), backend="eager")()


def reduce_without_returning(module, x, y):
    nll = compute_nll(module, x, y)
    nll[:, :2].mean()
    nll[:, 2:].mean()
    return torch.tensor(1.0)


def return_ignored_tokens(module, x, y):
    loss = compute_mean_loss(module, x, y.masked_fill(torch.arange(6) > 3, -100))
    return {"loss": loss, "logits": module(x), "target": y, "mask": y >= 0}


class OpaqueKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        logits.data_ptr()  # as in a kernel launch
        return logits.sum()


# (step, callback options). For a new quotation in unsupported-steps.md, add a step that triggers it.
UNSUPPORTED_STEPS = [
    (lambda m, x, y: compute_mean_loss(m, x, y) + compute_mean_loss(m, x.flip(1), y), {}),
    (lambda m, x, y: (compute_nll(m, x, y) * torch.tensor([[1.0], [-1.0]])).mean(), {}),
    (lambda m, x, y: compute_nll(m, x, y).square().mean(), {}),
    (lambda m, x, y: compute_nll(m, x, y).topk(3).values.mean(), {}),
    (lambda m, x, y: OpaqueKernel.apply(m(x)), {}),
    (compute_compiled_loss, {}),
    (make_shifted_step(return_shifted=False, fused=True), {}),
    (compute_mean_loss, {"watch": False}),
    (compute_mean_loss, {"loss_call": 1}),
    (reduce_without_returning, {}),
    (lambda m, x, y: None, {}),
    (lambda m, x, y: {"loss": compute_mean_loss(m, x, y), "logits": 2 * m(x), "target": y, "mask": y >= 0}, {}),
    (lambda m, x, y: {"loss": 1 + compute_mean_loss(m, x, y), "logits": m(x), "target": y}, {"watch": False}),
    (lambda m, x, y: {"nll": compute_nll(m, x, y).sum(1)}, {"watch": False}),
    (return_ignored_tokens, {}),
    (lambda m, x, y: compute_mean_loss(m, x, torch.where(y < 0, -100, 0)), {}),
    (lambda m, x, y: (compute_nll(m, x, y).sum(1).argmin() == 0).float(), {}),
    (lambda m, x, y: compute_mean_loss(m, x, torch.tensor(y.tolist())), {"group_by": lambda batch: ["a", "b"]}),
]


def get_rejection_message(step, options):
    loader = make_loader(*torch.randint(8, (2, 2, 6)))
    with pytest.raises(UnsupportedStepError) as error:
        make_trainer(PerplexityCallback(**options)).validate(Bigram(step), loader, verbose=False)
    return str(error.value)


def assert_quotations_match(page, messages):
    """Assert that each quotation on `page` is in some message, and that each message has a quotation."""
    quotations = find_quotations(page)
    assert [quotation for quotation in quotations if not any(quotation in message for message in messages)] == []
    assert [message for message in messages if not any(quotation in message for quotation in quotations)] == []


def test_unsupported_steps_quotations_match_emitted_messages():
    messages = [get_rejection_message(step, options) for step, options in UNSUPPORTED_STEPS]
    assert_quotations_match(GUIDE_DIRECTORY / "unsupported-steps.md", messages)


def test_unsupported_steps_example_message_matches_emitted_message():
    text, namespace = (GUIDE_DIRECTORY / "unsupported-steps.md").read_text(encoding="utf-8"), {}
    setup, example, expected_message = (block for _, block in find_code_blocks(text)[:3])
    exec(setup, namespace)
    with pytest.raises(UnsupportedStepError) as error:
        exec(example.replace("loss_call=0", ""), namespace)
    assert normalize_message(str(error.value)) == normalize_message(expected_message)


def save_sequences(path, samples):
    """Write a sequences file. Each sample is a prompt ID and a target ID."""
    meter, ids = PerplexityMeter(keep_sequences=True), torch.tensor(samples)
    labels = ids.masked_fill(torch.tensor([True, False]), -100)
    with meter.watch({"input_ids": ids, "labels": labels}):
        compute_mean_loss(Bigram(), ids[:, :-1], labels[:, 1:])
    meter.save_sequences(path)
    return path


def test_compare_quotations_match_emitted_messages():
    reference_path, messages = save_sequences("a.jsonl", [[0, 1], [0, 2]]), []
    for samples in ([[0, 1]], [[0, 1], [0, 3]], [[0, 3], [0, 4]], [[5, 1], [5, 2]]):
        with pytest.raises(ValueError, match=r"b\.jsonl") as error:
            compare(reference_path, save_sequences("b.jsonl", samples))
        messages.append(str(error.value))
    assert_quotations_match(GUIDE_DIRECTORY / "compare.md", messages)
