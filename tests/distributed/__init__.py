"""Multi-process tests on loopback. See `tests.support.launching` for how to write one."""
