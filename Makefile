PYTHON ?= python$(shell cat .python-version)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# torch, with CUDA, is about 3 GB and of use only with an NVIDIA driver.
EXTRAS ?= $(if $(shell nvidia-smi --list-gpus 2> /dev/null | grep '^GPU'),[gpu])

.PHONY: demo test benchmark

demo: .venv/installed
	$(BIN)/tsdehaze demo --out demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q tsdehaze
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

benchmark: .venv/installed-dev
	$(BIN)/python -m tests.benchmarks $(ONLY)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRAS)"
	touch $@

.venv/installed-dev: setup.cfg | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed
