PYTHON ?= python3
VENV ?= .venv
# Any pip requirement for torch, such as torch==2.11.0.
TORCH ?= torch

BIN := $(abspath $(VENV))/bin
# DeepSpeed looks for ninja on the PATH.
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint test-torches gpu

demo: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/tune run --nproc_per_node 2 full_finetune_distributed --config gradnorm/demo
	$(BIN)/gradnorm report outputs/demo

test: $(VENV)/.installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-torches:
	$(MAKE) test VENV=.venv-2.11 TORCH=torch==2.11.0 PYTHON=python3.12
	$(MAKE) test VENV=.venv-2.13 TORCH=torch==2.13.0 PYTHON=python3.14
	$(MAKE) test VENV=.venv-newest TORCH=torch

gpu: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet bitsandbytes
	benchmarks/gpu.sh $(DATA)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
