PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests and benchmarks start Python hundreds of times, and without bytecode each start compiles every module.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint bench docs clean

demo: $(VENV)/.base
	$(BIN)/wholeprog demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto -m "not long"

test-long: $(VENV)/.long
	$(BIN)/python -m pytest -q -n auto -m long

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.layering

# `make bench ONLY="planning executor"` runs some of the modules in benchmarks/.
bench: $(VENV)/.long
	$(BIN)/python -m benchmarks $(ONLY)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

clean:
	rm -rf $(VENV) site build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test]"
	touch $@ $(VENV)/.base

$(VENV)/.long: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test,examples,long]"
	touch $@ $(VENV)/.test $(VENV)/.base

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[docs]"
	touch $@ $(VENV)/.base
