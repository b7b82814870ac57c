PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/demo-installed
	$(BIN)/python examples/train_bytes.py

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

bench: .venv/test-installed
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group $* -e .
	touch $@
