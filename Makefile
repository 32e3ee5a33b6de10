# Each target first installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 GPU)
# `===` matches no local version, so a machine with a GPU never gets a "+cpu" build that pip finds first.
TORCH ?= $(if $(HAS_GPU),torch===2.13.0,torch==2.13.0)

.PHONY: demo test test-extended test-emulated test-gpu test-cluster lint bench install

demo: $(INSTALLED)
	$(BIN)/python examples/demo_chats.py runs/demo-chats
	$(BIN)/raypipe train examples/demo.yaml $(if $(HAS_GPU),gpus_per_stage=0.5) $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-extended: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --extended $(ARGS)

test-emulated: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --emulate-cuda $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -m tests.gpu_check $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest --exhaustive -m whole_cluster $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "raypipe needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) $(TORCH)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
ifneq ($(HAS_GPU),)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else f"torch {torch.__version__} can not use this GPU. Update the driver, or name a build that suits it: make TORCH=...")'
endif
	@touch $@
