PYTHON ?= python3
# The torch that tfm is developed on. For another, run: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-gpu bench docs

demo: .venv/.installed
	$(BIN)/tfm demo

test: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

test-gpu: .venv/.developing
	$(BIN)/pytest -m gpu
	$(BIN)/python -m tests.benchmarks.bench_gpu

# DATA holds shakespeare/ and multi30k/; docs/performance.md says where to get them.
# All of them take about three hours. For some: make bench DATA=data ONLY="training generation"
ONLY ?= startup training recurrent generation attention tokenizer limits finetuning kills translation gpu
bench: .venv/.developing
	$(if $(DATA),,$(error Name the data folder: make bench DATA=path))
	for name in $(ONLY); do $(BIN)/python -m tests.benchmarks.bench_$$name "$(DATA)" || exit 1; done

docs: .venv/.developing
	$(BIN)/python docs/commands.py
	$(BIN)/python docs/pictures.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("tfm needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing. torch is large, so the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
