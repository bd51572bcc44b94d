PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that suits the driver, or none without one. CUDA 13 dropped cards before Turing.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12") }')
# The emulator needs CuPy too. PyTorch brings CUDA libraries, which must be of CuPy's major version.
TEST_CUDA = $(or $(CUDA),cuda13)
PINS_cuda12 := torch==2.9.1
PINS_cuda13 := torch==2.13.0 "cuda-toolkit==13.0.*"
KERNELS := $(shell find kernels -name '*.cu' -o -name '*.cuh')

.PHONY: help demo test gpu-check lint format bench clean

help: ## List these commands
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(VENV)/.demo ## Run every scaler on real data, on the GPU if there is one
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev ## Run the tests, on the GPU or else the emulator (ARGS go to pytest)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

gpu-check: $(VENV)/.dev ## Run the tests and compute-sanitizer, and record the result
	$(BIN)/python -m tests.gpu_check $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Fix what ruff and clang-format can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(KERNELS)

bench: $(VENV)/.dev ## Time gpuscale and its peers (ARGS go to the benchmark)
	$(BIN)/python -m bench $(ARGS)

clean: ## Remove the virtual environment and the caches
	rm -rf $(VENV) .hypothesis .*_cache build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -c tests/constraints.txt -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.dev: pyproject.toml tests/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c tests/constraints.txt -e ".[dev,$(TEST_CUDA)]" $(PINS_$(TEST_CUDA))
	touch $@ $(VENV)/.demo
