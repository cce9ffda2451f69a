PYTHON ?= python3
VENV ?= .venv
# Which torch a new environment gets, such as TORCH=torch==2.13.0.
TORCH ?= torch>=2.11
BIN = $(VENV)/bin

.PHONY: demo quick test lint gpu

demo: $(VENV)/.installed
	$(BIN)/kvgpt demo

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -m "not (slow or hub or cuda)"

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Measures this GPU and tests it, in under 8 minutes, and writes gpu-report.json.
# It installs nothing. With no network, name the text: TEXT=tinyshakespeare.txt.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(TEXT)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e ".[dev]"
	touch $@ $(VENV)/.installed
