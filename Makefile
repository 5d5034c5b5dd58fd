PYTHON ?= python3
BIN := .venv/bin
JOBS := tests/launch tests/bench

.PHONY: setup demo test jobs examples soak lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[image,dev]'
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/examples $(addprefix --ignore ,$(JOBS))

jobs: setup
	$(BIN)/pytest -n 3 --dist loadfile $(JOBS)

examples: setup
	$(BIN)/pytest -n 2 tests/examples

soak: setup
	$(BIN)/pytest tests/checkpoints/test_kills.py --kills 15 -s

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python docs/make_causes.py
