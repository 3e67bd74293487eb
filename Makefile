PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
OLDEST := torch==2.6.0 torchvision==0.21.0 fastai==2.8.1 'fastcore<1.9' fastprogress==1.0.3
PYTEST := -m pytest -q -n 2

.PHONY: demo test lint generated export bench gpu-check test-oldest

demo: $(VENV)/installed
	$(BIN)/python -m fastai_mpt demo

test: lint generated
	$(BIN)/python $(PYTEST)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

export: $(VENV)/installed-dev
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-export

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.memory

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/installed
