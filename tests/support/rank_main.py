"""The entry point of a launch: python -m tests.support.rank_main LAUNCHER WORLD_SIZE DIRECTORY FUNCTION..."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from tests.support.helpers import find_free_port


def initialize_lightning():
    """Run a Trainer, which leaves its process group initialized."""
    from pytorch_lightning.callbacks import LambdaCallback

    from tests.support.models import Bigram, make_loader, make_tokens
    from tests.support.parallel import run_parallel_validation

    run_parallel_validation(Bigram(), make_loader(*make_tokens(4)), LambdaCallback())


def initialize_accelerate():
    from accelerate import Accelerator

    Accelerator(cpu=True)


INITIALIZERS = {"lightning": initialize_lightning, "accelerate": initialize_accelerate, "none": lambda: None}


def main(launcher, world_size, directory, *function_names):
    """Fork the ranks. With the launcher "none", this process is a rank, and the first function starts the group."""
    warnings.filterwarnings("error", ".*sync_dist")
    os.environ["TEST_WORLD_SIZE"] = world_size  # Lightning unsets WORLD_SIZE after each run.
    arguments = launcher, world_size, directory, function_names
    if launcher == "none":
        run_functions(*arguments)

    # Import once for all ranks, because the imports take longer than most tests.
    importlib.import_module("torch._dynamo")
    for name in function_names:
        pkgutil.resolve_name(name)
    os.environ.update(MASTER_PORT=str(find_free_port()), WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size)
    running = {}
    for rank in map(str, range(int(world_size))):
        os.environ["LOCAL_RANK"] = rank
        if launcher == "accelerate":
            os.environ["RANK"] = rank
        process = multiprocessing.get_context("fork").Process(target=run_functions, args=arguments)
        process.start()
        running[process.sentinel] = process

    exit_code = 0
    while running and not exit_code:
        process = running.pop(multiprocessing.connection.wait(running)[0])
        process.join()
        exit_code = process.exitcode
    for process in running.values():
        process.join(timeout=2)  # time to print its traceback, which may be the cause of the failure
        process.kill()
    os._exit(bool(exit_code))


def run_functions(launcher, world_size, directory, function_names):
    INITIALIZERS[launcher]()
    for name in function_names:
        print(f"started {name};", flush=True)
        test_directory = Path(directory, name)
        test_directory.mkdir(exist_ok=True)
        os.chdir(test_directory)
        pkgutil.resolve_name(name)(int(world_size))
        print(f"passed {name};", flush=True)
        if dist.is_initialized():
            dist.barrier()  # No rank may start the next test while another can still fail this one.
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down right after a collective.


if __name__ == "__main__":
    main(*sys.argv[1:])
