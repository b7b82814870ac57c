"""Print the tables of the performance page, using CUDA if available: python benchmarks/run.py [SECTION...]"""

import logging
import sys
import warnings

import scoring
import torch
import training
from timing import print_table

SECTIONS = {
    "peers": ("`update`: baseline time / ppl_metrics time (relative error against float64)", scoring.benchmark_update),
    "interfaces": ("Other interfaces and inputs: torchmetrics time / ppl_metrics time", scoring.benchmark_interfaces),
    "paths": ("The gradient, entropy, soft targets and other layouts", scoring.benchmark_other_paths),
    "linear": ("Scoring from hidden states: ppl_metrics time / `F.linear` time", scoring.benchmark_linear),
    "allocator": ("`update` if glibc keeps freed memory", scoring.benchmark_update_without_page_faults),
    "callback": ("The callback: time added to a training step", training.benchmark_callback),
    "ranks": ("The same under DDP, on two processes of one thread each", training.benchmark_ddp),
    "loops": ("Small or Python-bound steps: time with the callback / time without", training.benchmark_loops),
    "memory": ("Peak host memory on 2 GB of logits (Linux)", scoring.benchmark_memory),
    "start": ("Startup", scoring.benchmark_startup),
}
if torch.cuda.is_available():
    SECTIONS["training"] = ("The callback on GPU-sized models", training.benchmark_cuda_training)

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"Unknown sections {sorted(unknown)}; choose from {list(SECTIONS)}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        f"torch {torch.__version__},",
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads",
    )
    selected = sys.argv[1:] or [name for name in SECTIONS if name != "memory" or sys.platform == "linux"]
    # From `allocator` on, malloc trimming is disabled for the whole process, so the order of the sections matters.
    for name in sorted(selected, key=list(SECTIONS).index):
        title, generate_rows = SECTIONS[name]
        print_table(title, generate_rows(device))
