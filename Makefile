PYTHON ?= python3
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
NEWEST := build/newest/$(SCRIPTS)
# Two files at a time, each with a Ray of its own.
QUICK := -m 'not slow and not online and not gpu' --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-slow test-online test-gpu test-newest lint constraints

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/prestomap demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK)

test-slow: setup
	$(BIN)/pytest -m slow

# Calls the real providers, so it needs a network.
test-online: setup
	$(BIN)/pytest -m online

# Needs an NVIDIA GPU, and a CUDA build of torch.
test-gpu: setup
	$(BIN)/pytest -m gpu

# The quick tests with what `pip install .` takes today, whatever constraints.txt says. Set PYTHON to the newest too.
test-newest:
	$(PYTHON) -m venv --clear build/newest
	$(NEWEST)/python -m pip install --quiet --editable '.[dev]'
	OMP_NUM_THREADS=1 $(NEWEST)/pytest $(QUICK)

# mypy and import-linter read source trees, so the packages' folders are linked under their installed names.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typecheck/prestomap
	for name in errors models pipeline stac; do ln -sfn ../../../$$name build/typecheck/prestomap/$$name; done
	$(BIN)/mypy
	PYTHONPATH=build/typecheck $(BIN)/lint-imports

# Pins what is in .venv. Local version tags go, so that any build of a release satisfies its pin.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt
