PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-gpu bench

demo: $(VENV)/.core
	$(BIN)/omni-rt generate "a red circle on a blue background" --seed 1 -o demo.png

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.dev $(VENV)/.flash
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no GPU is visible'"
	$(BIN)/pytest -q -m gpu

# The figures in docs/benchmarks.md. Needs an 80 GB GPU, and 40 GB of disk for `load`.
REAL_SIZE := --model Qwen/Qwen-Image --load-format dummy
SIDES := --side 1024 --side 1328 --side 512
bench: $(VENV)/.flash
	$(BIN)/python -m omni_rt.bench model $(REAL_SIZE) $(SIDES)
	$(BIN)/python -m omni_rt.bench kernels $(REAL_SIZE) $(SIDES)
	$(BIN)/python -m omni_rt.bench parity $(REAL_SIZE) --side 512
	$(BIN)/python -m omni_rt.bench projection $(REAL_SIZE)
	$(BIN)/python -m omni_rt.bench load $(REAL_SIZE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.flash: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
