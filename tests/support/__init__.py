"""Shared models, step functions, test cases and launchers. Test files do not import each other."""
