PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test examples soak lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[image,dev]'
	touch $@

demo: setup
	$(BIN)/thinwire demo

test: setup
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/examples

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
