PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: run install test lint protos bench

run: .venv/.product
	$(BIN)/tracegrid demo

install: .venv/.extras

test: .venv/.tools .venv/.xclim
	$(BIN)/pytest --numprocesses auto

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf breaking protos --against tests/compatibility/released_protos.binpb
	protos/generate --check

protos: .venv/.tools
	protos/generate

bench: .venv/.tools
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.extras: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[all]'
	@touch $@ .venv/.product

.venv/.tools: .venv/.extras
	$(PIP) --group dev
	@touch $@

# xclim requires an older numpy than the product, so the tests run it in an environment of its own.
.venv/.xclim: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv .venv/xclim
	.venv/xclim/bin/python -m pip install --quiet --group xclim
	@touch $@
