PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast test-long lint test-gpu test-sanitizer test-faults test-load test-ui test-ray
.PHONY: bench bench-models bench-kernels bench-serve bench-profiles bench-checks figures

demo: $(VENV)/.core
	$(BIN)/omni-rt generate "a red circle on a blue background" --seed 1 -o demo.png

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not long"

test-fast: $(VENV)/.dev
	KERNEL_EXAMPLES=5 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "fast and not long"

test-long: $(VENV)/.dev
	$(BIN)/pytest -q -s -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no GPU is visible'"
	$(BIN)/pytest -q -m gpu

# The product at its real sizes, from files on disk. Needs an 80 GB GPU, 64 GiB of free memory, and 55 GiB
# in FULL_SIZE_DIR. The Qwen-Image parts need full-size-write's folders.
export FULL_SIZE_DIR ?= .full-size
SMALL_CARD := $(addprefix full-size-,qwen_draws qwen_edits glm bagel)
FULL_SIZE := full-size-write full-size-command-line $(SMALL_CARD) full-size-linears
.PHONY: test-full-size $(FULL_SIZE)

test-full-size: $(FULL_SIZE)

full-size-write: $(VENV)/.dev
	$(BIN)/python tests/full_size_checkpoint.py

full-size-command-line: $(VENV)/.dev
	$(BIN)/pytest -qs tests/full_size/slow_command_line.py

$(SMALL_CARD): full-size-%: $(VENV)/.dev
	$(BIN)/pytest -qs tests/full_size/slow_small_card.py -k $*

full-size-linears: $(VENV)/.dev
	$(BIN)/pytest -q tests/models/test_real_linears.py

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
	$(BIN)/pytest -q tests/serving/slow_playground.py tests/serving/test_playground.py

# In a network of its own, since Ray cannot be told to listen on loopback only.
test-ray: $(VENV)/.dev $(VENV)/.ray
	unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest -qs tests/serving/slow_replicas.py'

# Everything in docs/benchmarks.md. Needs an 80 GB GPU, and 40 GB of disk for `load`.
RESULTS := docs/results
BENCH := $(BIN)/python -m omni_rt.bench
QWEN := --model Qwen/Qwen-Image --load-format dummy
EDITOR := --model Qwen/Qwen-Image-Edit-2511 --load-format dummy
GLM := --model zai-org/GLM-Image --load-format dummy
BAGEL := --model ByteDance-Seed/BAGEL-7B-MoT --load-format dummy
SIZES := --size 1024 --size 1328 --size 512
FP8 := --repeats 1 --mode fp8 --mode fp8-all --mode fp8@22
ALONE := --repeats 1 --peer-steps 0 --no-new-shapes
OTHERS := --also zai-org/GLM-Image --also ByteDance-Seed/BAGEL-7B-MoT
PORT := 8000
LOAD := $(BENCH) serve --base-url http://127.0.0.1:$(PORT) --wait 600 --size 1024
# Starts a server, which stops with the recipe's line.
serving = $(BIN)/omni-rt serve $(1) --load-format dummy --port $(PORT) & trap "kill $$!; wait" EXIT

bench: bench-models bench-kernels bench-serve bench-profiles bench-checks
	$(MAKE) figures

bench-models: $(VENV)/.bench
	$(BENCH) model $(QWEN) $(SIZES) $(FP8) --mode bf16@42 --large 2560x1440 --json $(RESULTS)/qwen.json
	$(BENCH) model $(QWEN) --memory-limit-gib 10 --size 1024 --size 2560x1440 --steps 4 $(ALONE) --json $(RESULTS)/qwen-10.json
	$(BENCH) model $(EDITOR) $(ALONE) --json $(RESULTS)/qwen-edit.json
	$(BENCH) model $(GLM) --no-new-shapes $(FP8) --json $(RESULTS)/glm.json
	$(BENCH) model $(GLM) --size 832x1056 --sources 1 $(ALONE) --json $(RESULTS)/glm-edit.json
	$(BENCH) model $(BAGEL) --no-new-shapes $(FP8) --json $(RESULTS)/bagel.json
	$(BENCH) model $(BAGEL) --size 512 --steps 20 --no-new-shapes --json $(RESULTS)/bagel-512.json
	$(BENCH) model $(BAGEL) --sources 1 $(ALONE) --json $(RESULTS)/bagel-edit.json

bench-kernels: $(VENV)/.bench
	$(BENCH) kernels $(QWEN) $(SIZES) $(OTHERS) --json $(RESULTS)/kernels.json
	$(BENCH) roofline $(RESULTS)/kernels.json $(RESULTS)/roofline.webp

# With one step, a prior hardly waits for others' denoising, so its time is what eight together cost.
bench-serve: $(VENV)/.serve
	$(call serving,Qwen/Qwen-Image --max-num-seqs 1); \
	$(LOAD) --steps 4 --requests 6 --concurrency 1 --concurrency 2 --json $(RESULTS)/serve-qwen.json
	$(call serving,zai-org/GLM-Image); \
	$(LOAD) --concurrency 1 --requests 2 --concurrency 8 --requests 8 --json $(RESULTS)/serve-glm.json && \
	$(LOAD) --steps 1 --warm-ups 0 --concurrency 8 --requests 8 --json $(RESULTS)/serve-glm-one-step.json

bench-profiles: $(VENV)/.bench
	$(BENCH) profile $(QWEN) --steps 8 --json $(RESULTS)/profile-qwen.json
	$(BENCH) profile $(QWEN) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-qwen-fp8-all.json
	$(BENCH) profile $(GLM) --steps 8 --json $(RESULTS)/profile-glm.json
	$(BENCH) profile $(GLM) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-glm-fp8-all.json
	$(BENCH) profile $(BAGEL) --steps 8 --json $(RESULTS)/profile-bagel.json
	$(BENCH) profile $(BAGEL) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-bagel-fp8-all.json

bench-checks: $(VENV)/.bench
	$(BENCH) quality --json $(RESULTS)/quality.json
	$(BENCH) parity $(QWEN) --size 512 --json $(RESULTS)/parity-qwen.json
	$(BENCH) parity $(EDITOR) --size 512 --json $(RESULTS)/parity-qwen-edit.json
	$(BENCH) parity $(GLM) --size 512 --json $(RESULTS)/parity-glm.json
	$(BENCH) parity $(BAGEL) --size 512 --json $(RESULTS)/parity-bagel.json
	$(BENCH) projection $(QWEN) --json $(RESULTS)/projection.json
	$(BENCH) load $(QWEN) --json $(RESULTS)/load.json

# The docs' tables and the README's chart, from $(RESULTS). Needs no GPU.
figures: $(VENV)/.dev
	$(BIN)/python docs/figures/draw.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.bench $(VENV)/.dev $(VENV)/.dev-ui $(VENV)/.ray $(VENV)/.serve: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
