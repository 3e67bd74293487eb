PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
OLDEST := torch==2.6.0 torchvision==0.21.0 fastai==2.8.1 'fastcore<1.9' 'plum-dispatch<2.10' fastprogress==1.0.3
PYTEST := -m pytest -q -n 2

PAGES ?= nbs/guides/*.ipynb nbs/api/*.ipynb
ifeq ($(shell command -v quarto),)
QUARTO := $(VENV)/quarto
WITH_QUARTO := micromamba run -p $(abspath $(QUARTO))
endif

.PHONY: demo test lint export outputs docs bench gpu-check test-oldest

demo: $(VENV)/installed
	$(BIN)/python -m fastai_mpt demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2
	$(BIN)/python $(PYTEST)

test-oldest:
	python3.10 -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install $(OLDEST) -e '.[test]'
	.venv-oldest/bin/python $(PYTEST)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

export: $(VENV)/installed-dev
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-export

outputs: export
	PATH="$(BIN):$$PATH" PYTHONWARNINGS=ignore::FutureWarning,ignore:IProgress jupyter-execute --inplace $(PAGES)
	$(BIN)/nbdev-clean

docs: export $(QUARTO)
	rm -rf _proc _site docs
	PATH="$(BIN):$$PATH" $(WITH_QUARTO) $(BIN)/nbdev-proc-nbs
	cd _proc && $(WITH_QUARTO) quarto render --no-execute --quiet && mv _site ..
	sed -e 's/type: website/type: default/' -e 's/_site/_pages/' -e '/^format:/,$$d' nbs/_quarto.yml > _proc/_quarto.yml
	perl -pi -e 's/"output-file: [^"]*"/""/' _proc/*.ipynb _proc/*/*.ipynb  # nbdev's names end in .html
	cd _proc && $(WITH_QUARTO) quarto render --no-execute --quiet --to gfm -M wrap:none && mv _pages ../docs
	find docs -name '*.md' -exec perl -0pi -e 's/\.ipynb\)/.md)/g; s/<style>.*?<\/style>\s*//gs' {} +
	find docs -name '*.md' -exec perl -0pi -e 's/``` html\n(<div.*?)```/$$1/gs' {} +  # epoch tables come as source
	perl -pe 's/\]\((?!http)/](docs\//g' docs/index.md > README.md && rm docs/index.md
	$(BIN)/python tests/test_generated.py > docs/.sources

# `tee` would hide a failure, so the last line of the file carries the outcome.
gpu-check: $(VENV)/installed-dev
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		'gpu-check needs an NVIDIA card, and torch sees none. To see why: python -m fastai_mpt doctor')"
	@(outcome=passed; export HF_HUB_OFFLINE=1; \
		$(BIN)/python -m fastai_mpt doctor || outcome=failed; \
		$(BIN)/python $(PYTEST) -m cuda --tb=short || outcome=failed; \
		$(BIN)/python -m benchmarks.speed --rounds 3 --seconds 0.7 || outcome=failed; \
		echo "gpu-check $$outcome") 2>&1 | tee gpu-check.txt
	@tail -n 1 gpu-check.txt | grep -q passed

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.memory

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
