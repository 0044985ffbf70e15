PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard src/potluck/*/*/csrc/*)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-all test-torch-samples test-families lint

demo: $(VENV)/.installed
	$(BIN)/potluck train

test: $(VENV)/.installed-tests
	$(PYTEST) -m "not slow and not hub" $(ARGS)

test-all: $(VENV)/.installed-tests
	$(PYTEST) $(ARGS)

test-torch-samples: $(VENV)/.installed-tests
	$(BIN)/python tools/torch_samples.py $(ARGS)

test-families: $(VENV)/.installed-tests
	POTLUCK_SWEEP=all $(PYTEST) tests/training/test_families.py tests/training/draws tests/training/planning/test_streaming.py tests/inference/test_families.py $(ARGS)

lint: $(VENV)/.installed-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing potluck and torch into $(VENV)"
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	@touch $@

# A GPU build of torch brings its own Triton. Beside a CPU build, the tests need one to interpret and compile.
# timm comes without torchvision, which only its data loaders need, and which must match the build of torch.
$(VENV)/.installed-tests: $(VENV)/.installed requirements-test.txt
	$(INSTALL) --requirement requirements-test.txt
	$(INSTALL) --no-deps timm==1.0.32
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	@touch $@
