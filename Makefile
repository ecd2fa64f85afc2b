PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long lint test-gpu test-sanitizer test-faults test-load test-ui test-ray bench

demo: $(VENV)/.core
	$(BIN)/omni-rt generate "a red circle on a blue background" --seed 1 -o demo.png

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not long"

test-long: $(VENV)/.dev
	$(BIN)/pytest -q -s -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.dev $(VENV)/.flash
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no GPU is visible'"
	$(BIN)/pytest -q -m gpu

# Each tensor gets an allocation of its own, so that a read past its end shows. No graph can be
# recorded then, which rules out the selftest too.
test-sanitizer: $(VENV)/.dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/pytest -q -m gpu tests/kernels -k 'not graph and not selftest and not 2_31'

test-faults: $(VENV)/.dev
	$(BIN)/python tests/kernels/plant_faults.py

# 1,000 mixed requests to a server on the CPU. Writes docs/results/serve-load.json.
test-load: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/serving/slow_load.py

# Needs `chromium` on the PATH. Writes docs/playground.webp.
test-ui: $(VENV)/.dev $(VENV)/.dev-ui
	$(BIN)/pytest -q tests/serving/slow_playground.py

# In a network of its own, since Ray cannot be told to listen on loopback only.
test-ray: $(VENV)/.dev $(VENV)/.ray
	unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest -qs tests/serving/slow_replicas.py'

# The figures in docs/benchmarks.md. Needs an 80 GB GPU, and 40 GB of disk for `load`.
BENCH := $(BIN)/python -m omni_rt.bench
QWEN := --model Qwen/Qwen-Image --load-format dummy
EDITOR := --model Qwen/Qwen-Image-Edit-2511 --load-format dummy
GLM := --model zai-org/GLM-Image --load-format dummy
BAGEL := --model ByteDance-Seed/BAGEL-7B-MoT --load-format dummy
SIZES := --size 1024 --size 1328 --size 512
FP8 := --repeats 1 --mode fp8 --mode fp8-all --mode fp8@22
ALONE := --repeats 1 --peer-steps 0 --no-new-shapes
OTHERS := --also zai-org/GLM-Image --also ByteDance-Seed/BAGEL-7B-MoT
bench: $(VENV)/.flash $(VENV)/.bench
	$(BENCH) model $(QWEN) $(SIZES) $(FP8) --mode bf16@42 --large 2560x1440 --json bench-qwen.json
	$(BENCH) model $(QWEN) --memory-limit-gib 10 --size 1024 --size 2560x1440 --steps 4 $(ALONE) --json bench-qwen-10.json
	$(BENCH) model $(EDITOR) $(ALONE) --json bench-qwen-edit.json
	$(BENCH) model $(GLM) --no-new-shapes $(FP8) --json bench-glm.json
	$(BENCH) model $(GLM) --size 832x1056 --sources 1 $(ALONE) --json bench-glm-edit.json
	$(BENCH) model $(BAGEL) --no-new-shapes $(FP8) --json bench-bagel.json
	$(BENCH) model $(BAGEL) --size 512 --steps 20 --no-new-shapes --json bench-bagel-512.json
	$(BENCH) model $(BAGEL) --sources 1 $(ALONE) --json bench-bagel-edit.json
	$(BENCH) quality --json bench-quality.json
	$(BENCH) kernels $(QWEN) $(SIZES) $(OTHERS) --json bench-kernels.json
	$(BENCH) roofline bench-kernels.json bench-roofline.webp
	$(BENCH) parity $(QWEN) --size 512 --json bench-parity-qwen.json
	$(BENCH) parity $(EDITOR) --size 512 --json bench-parity-qwen-edit.json
	$(BENCH) parity $(GLM) --size 512 --json bench-parity-glm.json
	$(BENCH) parity $(BAGEL) --size 512 --json bench-parity-bagel.json
	$(BENCH) projection $(QWEN)
	$(BENCH) load $(QWEN)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.bench $(VENV)/.dev $(VENV)/.dev-ui $(VENV)/.flash $(VENV)/.ray: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
