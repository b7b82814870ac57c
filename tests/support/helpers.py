"""Independent float64 reference implementations, and subprocess utilities."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import ppl_metrics
from ppl_metrics import PerplexityWarning

ROOT = Path(__file__).parents[2]


def approx(expected, rel=1e-5):
    return pytest.approx(expected, rel=rel, abs=1e-12, nan_ok=True)


def compute_reference_nll(logits, target):
    """Compute the per-token NLL in NumPy float64. It is 0 where the target is -100."""
    logits, target = logits.detach().cpu().double().numpy(), target.cpu().long().numpy()
    with np.errstate(all="ignore"):
        shifted_logits = logits - logits.max(-1, keepdims=True)
        target_logits = np.take_along_axis(shifted_logits, np.clip(target, 0, None)[..., None], -1)[..., 0]
        return np.where(target == -100, 0.0, np.log(np.exp(shifted_logits).sum(-1)) - target_logits)


def compute_reference_ce(logits, target):
    return float(compute_reference_nll(logits, target).sum() / (target.long() != -100).sum().item())


def compute_reference_ppl(logits, target):
    return float(np.exp(compute_reference_ce(logits, target)))


def train_byte_level_tokenizer(text):
    """Train a GPT-2-style tokenizer on `text`, so that no test needs network access."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    bpe_tokenizer = tokenizers.ByteLevelBPETokenizer()
    bpe_tokenizer.train_from_iterator([text] * 2, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe_tokenizer.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def find_free_port():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        return server_socket.getsockname()[1]


def start_python(*arguments, cwd=None, **environment):
    loopback_environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **loopback_environment, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    )


def kill_process(process):
    """Kill the process group of a process from `start_python`, and return its output."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def wait_for_process(process, timeout=240, exit_code=0):
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        pytest.fail(f"Timed out:\n{kill_process(process)[-6000:]}")
    assert exit_code in (None, process.returncode), output[-6000:]
    return output


def run_python(*arguments, exit_code=0, **options):
    return wait_for_process(start_python(*arguments, **options), exit_code=exit_code)


def measure_peak_growth_mb(setup, statement):
    """Run `setup` and then `statement` in a new process, and return the peak RSS increase during `statement`."""
    if sys.platform != "linux":
        pytest.skip("requires /proc")
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply_async(_measure_peak_growth_mb, (setup, statement)).get(timeout=240)


def _measure_peak_growth_mb(setup, statement):
    def read_status_kb(name):
        return int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

    torch.set_num_threads(1)
    namespace = {"torch": torch, "pm": ppl_metrics}
    exec(setup, namespace)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_status_kb("VmRSS")
    exec(statement, namespace)
    return (read_status_kb("VmHWM") - before) / 1024


def capture_warnings(function, *args, **kwargs):
    """Call `function`, and return its result and the message of every `PerplexityWarning` that it emitted."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, [str(warning.message) for warning in caught if issubclass(warning.category, PerplexityWarning)]
