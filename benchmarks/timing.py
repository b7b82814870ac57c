"""Timing and table output. Measurements are interleaved, so that varying machine load affects all functions equally."""

import ctypes
import platform
import statistics
import subprocess
import sys
import time

import torch


def measure_median_times(functions, device="cpu", min_seconds=1.0, call_count=1):
    """Return each function's median seconds per call. Every timed run of `call_count` calls follows a warm-up run."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    for function in functions.values():
        function()
    times, deadline = {name: [] for name in functions}, time.perf_counter() + min_seconds
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < 3:
        for name, function in functions.items():
            for _ in range(2):
                synchronize()
                start = time.perf_counter()
                for _ in range(call_count):
                    function()
                synchronize()
                elapsed = time.perf_counter() - start
            times[name].append(elapsed / call_count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def disable_malloc_trimming():
    """Stop glibc from returning freed memory, because page faults add more variance than the overhead being measured.

    This shortens the steps and the baselines, but not the work of ppl_metrics. It lasts until the process exits.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def print_table(title, rows):
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n### {title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)


def run_in_subprocess(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **options)
    return [float(value) for value in result.stdout.split()]
