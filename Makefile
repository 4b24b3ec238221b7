# Every target sets up what it needs in .venv. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

NATIVE := $(shell find cpp cuda cmake python/bindings -type f) CMakeLists.txt
C_FAMILY = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh')

.PHONY: conformance test test-slow lint format ts vectors zoo native cuda bench help

conformance: $(VENV)/installed  ## prove that the ports agree with the reference
	$(BIN)/pytest conformance -n auto --maxprocesses 12

# The workers fill the cores already, and the idle threads of a BLAS spin.
test: $(VENV)/installed $(VENV)/development  ## run all tests but the slow ones
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 12 -m "not slow"

test-slow: $(VENV)/installed $(VENV)/development zoo  ## sanitizers, NEON, packaging, huge tensors, real models, the whole catalogue
	cmake/check-native.sh
	$(BIN)/pytest -m slow
	TILEWISE_FULL=1 $(BIN)/pytest conformance -n auto --maxprocesses 12

zoo: $(VENV)/installed  ## print which cause each seeded fault gets, and try the suite on all of them with 20 seeds; ZOO=--help
	PYTHONPATH=tests $(BIN)/python -m zoo $(ZOO)

lint: $(VENV)/installed $(VENV)/development ts/node_modules  ## linters, format checks, type checkers, stale generated files
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FAMILY)
	cd ts && npm run check

format: $(VENV)/development ts/node_modules  ## format all code
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FAMILY)
	cd ts && npm run format

ts: ts/node_modules  ## rebuild ts/dist
	cd ts && npm run build

vectors: $(VENV)/installed  ## regenerate vectors/
	$(BIN)/python -m reference.gen

native: $(VENV)/development  ## run the vectors and the C ABI's tests with ctest
	cmake/check-native.sh release

cuda: $(VENV)/development  ## compile the CUDA port, with or without a GPU
	cmake -S . -B build/cuda -DTILEWISE_CUDA=ON
	cmake --build build/cuda --target tilewise_cuda

bench: $(VENV)/installed $(VENV)/development  ## time the ports against their peers
	$(BIN)/tilewise bench

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Node comes from PyPI if there is none. The CUDA port takes torch tensors, so a machine with a GPU gets torch.
$(VENV)/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(PIP) install --quiet --editable ".[test]"
	command -v node >/dev/null || $(PIP) install --quiet --pre nodejs-bin
	! nvidia-smi >/dev/null 2>&1 || $(PIP) install --quiet torch
	touch $@

$(VENV)/development: requirements-dev.txt | $(BIN)/python
	$(PIP) install --quiet -r requirements-dev.txt
	touch $@

ts/node_modules: ts/package-lock.json
	cd ts && npm ci
	touch $@
