"""Run tests on every rank of a multi-process launch, on loopback and with a timeout.

To write such a test, add a function to any file in tests/distributed:

    @on_ranks(2)
    def test_something(world_size): ...

`world_size` is its only argument, because fixtures are not available on the ranks. The process group is already
initialized, and the working directory is empty and shared by the ranks. Selected tests with the same launcher and world
size run sequentially in one launch, so prefer the existing world sizes: 2 and 4, and 3 for accelerate.
"""

import subprocess

import pytest

from tests.support.helpers import kill_process, start_python

TIMEOUT_SECONDS = 240
SUCCESS_STATUS = "exited successfully"


def on_ranks(*world_sizes, launcher="lightning", last=False):
    """Mark a test to run on every rank, once per world size.

    `launcher` is "lightning" or "accelerate". Set `last` if the test leaves the ranks in different states.
    """

    def mark_test(test):
        test = pytest.mark.parametrize("world_size", world_sizes)(test)
        return pytest.mark.on_ranks(launcher=launcher, last=last)(test)

    return mark_test


def get_qualified_name(function):
    return f"{function.__module__}.{function.__name__}"


def make_torchrun_arguments(*options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]


def make_rank_arguments(launcher, world_size, directory, functions):
    """Return the command-line arguments with which Python or torchrun starts a rank."""
    return ["-m", "tests.support.rank_main", launcher, world_size, directory, *map(get_qualified_name, functions)]


class Launch:
    """A completed multi-process run of `tests`, which stops at the first failure."""

    def __init__(self, launcher, world_size, directory, tests):
        process = start_python(*make_rank_arguments(launcher, world_size, directory, tests), cwd=directory)
        try:
            process.communicate(timeout=TIMEOUT_SECONDS)
            self.exit_status = f"exited with code {process.returncode}" if process.returncode else SUCCESS_STATUS
        except subprocess.TimeoutExpired:
            self.exit_status = f"timed out after {TIMEOUT_SECONDS} s"
        finally:
            self.output = kill_process(process)
        self.world_size, self.directory = world_size, directory

        started_tests = [test for test in tests if f"started {get_qualified_name(test)};" in self.output]
        self.tests = started_tests or tests  # If the launch cannot start, all of its tests fail.

    def assert_passed(self, test):
        """Fail unless `test` passed on every rank. The last test also fails if the launch did not exit successfully."""
        name = get_qualified_name(test)
        pass_count = self.output.count(f"passed {name};")
        has_exit_error = test is self.tests[-1] and self.exit_status != SUCCESS_STATUS
        if pass_count != self.world_size or has_exit_error:
            test_output = self.output.split(f"started {name};", 1)[-1]
            summary = f"The test passed on {pass_count} of {self.world_size} ranks, and the launch {self.exit_status}."
            pytest.fail(f"{summary}\n{test_output[-6000:]}", pytrace=False)


class LaunchCache:
    """Launch scheduled tests on first request, and relaunch those that an earlier failure prevented from starting."""

    def __init__(self, make_directory):
        self.make_directory = make_directory
        self.scheduled = {}  # (launcher, world_size) -> list of tests
        self.completed = {}  # (launcher, world_size, test) -> Launch

    def schedule_test(self, test, world_size, launcher):
        self.scheduled.setdefault((launcher, world_size), []).append(test)

    def get_launch(self, test, world_size, launcher="lightning"):
        while (launcher, world_size, test) not in self.completed:
            scheduled = self.scheduled.get((launcher, world_size), [])
            candidates = scheduled if test in scheduled else [test]
            pending = [candidate for candidate in candidates if (launcher, world_size, candidate) not in self.completed]
            launch = Launch(launcher, world_size, self.make_directory(), pending)
            self.completed |= {(launcher, world_size, started_test): launch for started_test in launch.tests}
        return self.completed[launcher, world_size, test]
