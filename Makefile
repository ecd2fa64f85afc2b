PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast test-long lint test-gpu test-sanitizer test-faults test-load test-ui test-ray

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

# The product at its real sizes, from files on disk. Needs an 80 GB GPU, 64 GiB of free memory, and 145 GiB
# in FULL_SIZE_DIR. The Qwen-Image parts need full-size-write's folders.
export FULL_SIZE_DIR ?= .full-size
SMALL_CARD := $(addprefix full-size-,qwen_draws qwen_edits qwen21 glm bagel)
FULL_SIZE := full-size-write full-size-command-line $(SMALL_CARD) full-size-linears
# The soak alone in each other mode, as in soak-glm-int4. "convrot" is a rotated INT8 file.
# Together they need 181 GiB in FULL_SIZE_DIR.
SOAKS := $(foreach mode,int8 int4,$(addsuffix -$(mode),soak-qwen_draws soak-qwen_edits soak-qwen21 soak-glm soak-bagel))
GGUF_SOAKS := soak-qwen_draws-gguf soak-qwen_edits-gguf
CONVROT_SOAKS := soak-qwen_draws-convrot soak-qwen_edits-convrot
SOAKS += $(GGUF_SOAKS) $(CONVROT_SOAKS)
.PHONY: test-full-size test-soak $(FULL_SIZE) $(SOAKS)

test-full-size: $(FULL_SIZE)

test-soak: $(SOAKS)

# Random weights on disk, written when a target first needs them: 54 GiB, 18 GiB and 19 GiB.
QWEN_FOLDER := $(FULL_SIZE_DIR)/Qwen-Image
GGUF_DENOISER := $(FULL_SIZE_DIR)/qwen-image-Q4_K_M.gguf
GGUF_ENCODER := $(FULL_SIZE_DIR)/qwen2.5-vl-Q4_K_M.gguf
INT8_DENOISER := $(FULL_SIZE_DIR)/qwen-image-int8-convrot.safetensors
# And the other models': 33 GiB, 28 GiB and 29 GiB.
GLM_FOLDER := $(FULL_SIZE_DIR)/GLM-Image
BAGEL_FOLDER := $(FULL_SIZE_DIR)/BAGEL-7B-MoT
QWEN21_FOLDER := $(FULL_SIZE_DIR)/Qwen-Image-2.1
.DELETE_ON_ERROR:

$(QWEN_FOLDER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_checkpoint.py

$(GGUF_DENOISER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_files.py gguf

$(INT8_DENOISER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_files.py int8

$(GLM_FOLDER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_folders.py glm

$(BAGEL_FOLDER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_folders.py bagel

$(QWEN21_FOLDER): | $(VENV)/.dev
	$(BIN)/python tests/full_size_folders.py qwen21

full-size-write: $(VENV)/.dev
	$(BIN)/python tests/full_size_checkpoint.py

full-size-command-line: $(VENV)/.dev
	$(BIN)/pytest -qs tests/full_size/slow_command_line.py

full-size-glm soak-glm-int4: | $(GLM_FOLDER)
full-size-bagel soak-bagel-int4: | $(BAGEL_FOLDER)
full-size-qwen21 soak-qwen21-int4: | $(QWEN21_FOLDER)
soak-qwen_draws-int4 soak-qwen_edits-int4: | $(QWEN_FOLDER)

$(SMALL_CARD): full-size-%: $(VENV)/.dev
	$(BIN)/pytest -qs tests/full_size/slow_small_card.py -k $*-fp8

$(GGUF_SOAKS): $(GGUF_DENOISER)
$(CONVROT_SOAKS): $(INT8_DENOISER)
$(SOAKS): soak-%: $(VENV)/.dev
	$(BIN)/pytest -qs 'tests/full_size/slow_small_card.py::test_soak[$*]'

full-size-linears: $(VENV)/.dev
	$(BIN)/pytest -q tests/models/test_real_linears.py

# Each tensor gets an allocation of its own, so that a read past its end shows. No graph can be
# recorded then, which rules out the selftest too.
test-sanitizer: $(VENV)/.dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/pytest -q -m gpu tests/kernels -k 'not graph and not selftest and not 2_31'

test-faults: $(VENV)/.dev
	$(BIN)/python tests/kernels/plant_faults.py

# 5,000 mixed requests to a server of two replicas on the CPU, one of which is killed. Writes docs/results/serve-load.json.
test-load: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/serving/slow_load.py

# Needs `chromium` on the PATH. Writes docs/playground.webp.
test-ui: $(VENV)/.dev $(VENV)/.dev-ui
	$(BIN)/pytest -q tests/serving/slow_playground.py tests/serving/test_playground.py

# In a network of its own, since Ray cannot be told to listen on loopback only.
test-ray: $(VENV)/.dev $(VENV)/.ray
	unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest -qs tests/serving/slow_replicas.py'

# The benchmark. It needs an 80 GB GPU, 40 GB of disk for `load`, and 119 GiB in FULL_SIZE_DIR.
RESULTS := docs/results
BENCH := $(BIN)/python -m omni_rt.bench
QWEN := --model Qwen/Qwen-Image --load-format dummy
EDITOR := --model Qwen/Qwen-Image-Edit-2511 --load-format dummy
TURBO := --model Qwen/Qwen-Image-2.1-Turbo --load-format dummy
GLM := --model zai-org/GLM-Image --load-format dummy
BAGEL := --model ByteDance-Seed/BAGEL-7B-MoT --load-format dummy

# The README's figures again, each beside the stored one, in about four minutes. It leaves $(RESULTS) alone,
# and a model that fails does not stop the others.
QUICK_RESULTS ?= bench-quick-results
quick = $(BENCH) quick $(RESULTS)/$(1).json $(2) --mode fp8-all --mode fp8@22 --json $(QUICK_RESULTS)/$(1).json
.PHONY: bench-quick

bench-quick: $(VENV)/.bench
	mkdir -p $(QUICK_RESULTS)
	status=0; \
	$(call quick,qwen,$(QWEN) --size 1024 --size 512) || status=1; \
	$(call quick,glm,$(GLM)) || status=1; \
	$(call quick,bagel,$(BAGEL)) || status=1; \
	exit $$status

# Everything in docs/benchmarks.md, and its groups. Each `measure-` target below writes its own files in
# $(RESULTS), and make runs it once, however many tables ask for it.
.PHONY: bench bench-models bench-kernels bench-serve bench-checks figures options

bench: bench-models bench-kernels bench-serve bench-profiles bench-checks
	$(MAKE) figures

bench-models: bench-headline bench-whole-requests bench-new-shapes bench-steps bench-bagel-passes
bench-models: bench-tokens bench-modes bench-streamed bench-adapters
bench-models: bench-small-cards bench-batching bench-qwen21 bench-controlnet
bench-kernels: bench-ops bench-attention bench-flux
bench-serve: bench-serving
bench-checks: bench-quality bench-rounding bench-projection bench-loading bench-starting

SMALL_CARDS := $(addprefix measure-small-,gguf convrot int4 host-gguf host-int4 glm bagel)

# One target for each table of docs/figures/tables.py.
.PHONY: bench-headline bench-whole-requests bench-new-shapes bench-steps bench-bagel-passes bench-tokens
.PHONY: bench-modes bench-streamed bench-adapters bench-quality bench-ops bench-attention bench-serving
.PHONY: bench-rounding bench-loading bench-projection bench-profiles bench-flux
.PHONY: bench-small-cards bench-batching bench-starting bench-qwen21 bench-controlnet

bench-headline: measure-qwen measure-glm measure-bagel
bench-whole-requests: bench-steps bench-bagel-passes
bench-new-shapes: measure-qwen
bench-steps: measure-qwen measure-qwen-edit measure-glm measure-glm-edit
bench-bagel-passes: measure-bagel measure-bagel-512 measure-bagel-edit
bench-tokens: measure-glm measure-bagel
bench-modes: measure-qwen measure-glm measure-bagel
bench-streamed: measure-qwen-10
bench-adapters: measure-qwen
bench-small-cards: $(SMALL_CARDS)
bench-batching: measure-batching
bench-qwen21: measure-qwen21
bench-controlnet: measure-controlnet
bench-starting: measure-start-dummy measure-start-folder
bench-quality: measure-quality measure-perplexity
bench-ops: measure-kernels
bench-attention: measure-kernels
bench-flux: measure-flux
bench-serving: measure-serve-qwen measure-serve-glm
bench-rounding: measure-parity
bench-loading: measure-load
bench-projection: measure-projection
bench-profiles: measure-profiles

MEASURE := $(addprefix measure-,qwen qwen-10 qwen-edit qwen21 controlnet glm glm-edit bagel bagel-512 bagel-edit)
MEASURE += $(addprefix measure-,kernels flux quality parity load projection profiles)
MEASURE += $(addprefix measure-,batching start-dummy start-folder perplexity)
MEASURE += $(SMALL_CARDS)
MEASURE_SERVER := measure-serve-qwen measure-serve-glm
.PHONY: $(MEASURE) $(MEASURE_SERVER)
$(MEASURE): $(VENV)/.bench
$(MEASURE_SERVER): $(VENV)/.serve

SIZES := --size 1024 --size 1328 --size 512
MODES := --repeats 1 --mode fp8 --mode fp8-all --mode int8 --mode fp8@22
NO_PEER := --repeats 1 --peer-steps 0 --no-new-shapes
OTHER_MODELS := --also zai-org/GLM-Image --also ByteDance-Seed/BAGEL-7B-MoT

measure-qwen:
	$(BENCH) model $(QWEN) $(SIZES) $(MODES) --mode bf16@42 --large 2560x1440 --json $(RESULTS)/qwen.json

measure-qwen-10:
	$(BENCH) model $(QWEN) --memory-limit-gib 10 --size 1024 --size 2560x1440 --steps 4 $(NO_PEER) --json $(RESULTS)/qwen-10.json

measure-qwen-edit:
	$(BENCH) model $(EDITOR) $(NO_PEER) --json $(RESULTS)/qwen-edit.json

measure-qwen21:
	$(BENCH) model $(TURBO) --steps 8 --size 1024 --size 2048 --mode fp8-all --json $(RESULTS)/qwen21.json

measure-controlnet:
	$(BENCH) steps $(QWEN) --controlnet InstantX/Qwen-Image-ControlNet-Union --json $(RESULTS)/controlnet.json

measure-glm:
	$(BENCH) model $(GLM) --no-new-shapes $(MODES) --json $(RESULTS)/glm.json

measure-glm-edit:
	$(BENCH) model $(GLM) --size 832x1056 --sources 1 $(NO_PEER) --json $(RESULTS)/glm-edit.json

measure-bagel:
	$(BENCH) model $(BAGEL) --no-new-shapes $(MODES) --json $(RESULTS)/bagel.json

measure-bagel-512:
	$(BENCH) model $(BAGEL) --size 512 --steps 20 --no-new-shapes --json $(RESULTS)/bagel-512.json

measure-bagel-edit:
	$(BENCH) model $(BAGEL) --sources 1 $(NO_PEER) --json $(RESULTS)/bagel-edit.json

SMALL := $(BENCH) small-card --size 1024
GGUF_FILES := --transformer $(GGUF_DENOISER) --text-encoder $(GGUF_ENCODER)
SMALL_HOST := --memory-limit-gib 7 --host-limit-gib 16

measure-small-gguf: $(GGUF_DENOISER)
	$(SMALL) $(QWEN) --steps 20 $(GGUF_FILES) --memory-limit-gib 15 --json $(RESULTS)/small-gguf.json

measure-small-convrot: $(INT8_DENOISER)
	$(SMALL) $(QWEN) --steps 20 --transformer $(INT8_DENOISER) --memory-limit-gib 22 --baseline int8 --json $(RESULTS)/small-convrot.json

measure-small-int4: | $(QWEN_FOLDER)
	$(SMALL) --model $(QWEN_FOLDER) --steps 20 --quantization int4 --memory-limit-gib 11 --json $(RESULTS)/small-int4.json

measure-small-host-gguf: $(GGUF_DENOISER)
	$(SMALL) $(QWEN) --steps 20 $(GGUF_FILES) $(SMALL_HOST) --peer-steps 0 --json $(RESULTS)/small-host-gguf.json

measure-small-host-int4: | $(QWEN_FOLDER)
	$(SMALL) --model $(QWEN_FOLDER) --steps 20 --quantization int4 $(SMALL_HOST) --json $(RESULTS)/small-host-int4.json

# A folder would turn Jacobi decoding on, and on random weights its guesses flatter the token's time.
measure-small-glm:
	$(SMALL) $(GLM) --quantization int4 --memory-limit-gib 7 --json $(RESULTS)/small-glm.json

measure-small-bagel: | $(BAGEL_FOLDER)
	$(SMALL) --model $(BAGEL_FOLDER) --quantization int4 --memory-limit-gib 11 --json $(RESULTS)/small-bagel.json

measure-batching:
	$(BENCH) batching $(QWEN) --quantization fp8 --json $(RESULTS)/batching.json

measure-start-dummy:
	$(BENCH) start $(QWEN) --size 1024 --steps 4 --json $(RESULTS)/start-dummy.json

measure-start-folder: | $(QWEN_FOLDER)
	$(BENCH) start --model $(QWEN_FOLDER) --size 1024 --steps 8 --json $(RESULTS)/start-folder.json

measure-kernels:
	$(BENCH) kernels $(QWEN) $(SIZES) $(OTHER_MODELS) --json $(RESULTS)/kernels.json
	$(BENCH) roofline $(RESULTS)/kernels.json $(RESULTS)/roofline.webp

measure-flux:
	$(BENCH) flux --mode fp8 --mode int8 --mode int4 --json $(RESULTS)/flux.json

measure-quality:
	$(BENCH) quality --json $(RESULTS)/quality.json

# This needs no GPU. It downloads SmolLM2-135M, and takes about ten minutes on one core.
measure-perplexity:
	$(BENCH) perplexity --json $(RESULTS)/perplexity.json

measure-parity:
	$(BENCH) parity $(QWEN) --size 512 --json $(RESULTS)/parity-qwen.json
	$(BENCH) parity $(EDITOR) --size 512 --json $(RESULTS)/parity-qwen-edit.json
	$(BENCH) parity $(TURBO) --size 512 --json $(RESULTS)/parity-qwen21.json
	$(BENCH) parity $(GLM) --size 512 --json $(RESULTS)/parity-glm.json
	$(BENCH) parity $(BAGEL) --size 512 --json $(RESULTS)/parity-bagel.json

measure-load:
	$(BENCH) load $(QWEN) --json $(RESULTS)/load.json

measure-projection:
	$(BENCH) projection $(QWEN) --json $(RESULTS)/projection.json

measure-profiles:
	$(BENCH) profile $(QWEN) --steps 8 --json $(RESULTS)/profile-qwen.json
	$(BENCH) profile $(QWEN) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-qwen-fp8-all.json
	$(BENCH) profile $(GLM) --steps 8 --json $(RESULTS)/profile-glm.json
	$(BENCH) profile $(GLM) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-glm-fp8-all.json
	$(BENCH) profile $(BAGEL) --steps 8 --json $(RESULTS)/profile-bagel.json
	$(BENCH) profile $(BAGEL) --steps 8 --quantization fp8-all --json $(RESULTS)/profile-bagel-fp8-all.json

PORT := 8000
SEND_LOAD := $(BENCH) serve --base-url http://127.0.0.1:$(PORT) --wait 600 --size 1024
# The server stops when the recipe's line ends.
start_server = $(BIN)/omni-rt serve $(1) --load-format dummy --port $(PORT) & trap "kill $$!; wait" EXIT

measure-serve-qwen:
	$(call start_server,Qwen/Qwen-Image --max-num-seqs 1); \
	$(SEND_LOAD) --steps 4 --requests 6 --concurrency 1 --concurrency 2 --json $(RESULTS)/serve-qwen.json

# With one step, a prior hardly waits for others' denoising, so its time is what eight together cost.
measure-serve-glm:
	$(call start_server,zai-org/GLM-Image); \
	$(SEND_LOAD) --concurrency 1 --requests 2 --concurrency 8 --requests 8 --json $(RESULTS)/serve-glm.json && \
	$(SEND_LOAD) --steps 1 --warm-ups 0 --concurrency 8 --requests 8 --json $(RESULTS)/serve-glm-one-step.json

# The docs' tables and the README's chart, from $(RESULTS). Needs no GPU.
figures: $(VENV)/.dev
	$(BIN)/python docs/figures/draw.py

# The tables of docs/options.md, from the options' declarations.
options: $(VENV)/.dev
	$(BIN)/python docs/figures/options_page.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.bench $(VENV)/.dev $(VENV)/.dev-ui $(VENV)/.ray $(VENV)/.serve: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
