# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UNLESS_ALL := and not slow
# The install compiles no bytecode, so the first import must be free to keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-integration lint sanitize

demo: $(VENV)/.installed
	$(BIN)/rooftop generate "Why is the sky blue?" --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--revision 12fd25f77366fa6b3b4b768ec3050bf629380bac

test-all: UNLESS_ALL :=
test test-all: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not gpu and not large $(UNLESS_ALL)" -n auto --maxprocesses 4 --dist worksteal
	$(BIN)/python -m pytest -m "gpu or large"

test-integration: $(VENV)/.integration
	$(BIN)/python -m pytest tests/integration -m "not slow"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/.installed
	PYTHON=$(BIN)/python tests/sanitize.sh

$(VENV)/.integration: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev,integration]"
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). PyTorch is several GB, so the first time takes minutes."
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
