PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
OLDEST := torch==2.6.0 torchvision==0.21.0 fastai==2.8.1 'fastcore<1.9' 'plum-dispatch<2.10' fastprogress==1.0.3
VIRTUAL_GPU := $(BIN)/python -m tests.virtual_gpu
PYTEST := -m pytest -q -n 2

PAGES ?= $(wildcard nbs/*.ipynb nbs/*/*.ipynb)
KNOWN_WARNINGS := ignore::FutureWarning,ignore:IProgress,ignore:bf16 is emulated,ignore:fp16 is emulated
PATIENCE ?= 1
SIMULATED := resnet18-ready python-bound collab tabular resnet50-ready predictions
ifeq ($(shell command -v quarto),)
QUARTO := $(VENV)/quarto
WITH_QUARTO := micromamba run -p $(abspath $(QUARTO))
endif

.PHONY: demo test test-notebooks lint export outputs docs bench bench-fits bench-counts bench-threshold bench-memory bench-speed bench-overhead bench-reading bench-gpu-simulated gpu-check test-oldest test-newest

demo: $(VENV)/installed
	$(BIN)/python -m fastai_mpt demo

test: $(VENV)/installed-dev
	$(MAKE) -j 2 lint test-notebooks
	$(BIN)/python $(PYTEST)
	$(VIRTUAL_GPU) "RTX 2080" $(PYTEST) -m "cuda and not ampere"
	$(VIRTUAL_GPU) "RTX 3090" $(PYTEST) -m "cuda and ampere"

test-notebooks: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

test-oldest:
	python3.10 -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install $(OLDEST) -e '.[test]'
	.venv-oldest/bin/python $(PYTEST)

test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install -e '.[test]'
	.venv-newest/bin/python -m fastai_mpt demo
	.venv-newest/bin/python $(PYTEST)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

export: $(VENV)/installed-dev
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-export

outputs: export
	PATH="$(BIN):$$PATH" PYTHONWARNINGS='$(KNOWN_WARNINGS)' jupyter-execute --inplace $(PAGES)
	$(BIN)/nbdev-clean

docs: export $(QUARTO)
	PATH="$(BIN):$$PATH" $(WITH_QUARTO) $(BIN)/python tools/docs.py
	$(BIN)/python tests/test_generated.py > docs/.sources

gpu-check: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(PARTS) --patience $(PATIENCE)

bench: bench-fits bench-counts bench-threshold bench-memory bench-speed bench-overhead bench-reading

bench-fits bench-counts bench-threshold bench-memory bench-speed bench-overhead bench-reading: bench-%: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-gpu-simulated: $(VENV)/installed-dev
	PYTHONWARNINGS=ignore VIRTUAL_GPU_MODE=dry,cpu_time $(VIRTUAL_GPU) "RTX 4090" -m benchmarks.fits $(or $(ARGS),$(SIMULATED)) --rivals to_fp16

$(VENV)/quarto:
	@command -v micromamba >/dev/null || { echo "make docs needs Quarto: https://quarto.org/docs/get-started"; exit 1; }
	micromamba create -y -q -p $(abspath $@) -c conda-forge quarto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/installed
