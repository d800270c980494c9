PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format docs bench

demo: .venv/.runtime
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -n auto

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.runtime
	$(BIN)/python docs/write_reference.py

bench: .venv/.bench
	$(BIN)/python benchmarks/measure.py
	$(BIN)/python benchmarks/growth.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[jax]' matplotlib
	touch $@ .venv/.runtime
