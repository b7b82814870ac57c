"""The test suite. It is a package so that subdirectories such as `lightning` do not shadow installed libraries."""
