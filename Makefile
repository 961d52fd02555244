PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
WORKERS ?= logical
# Each worker starts on its own part of the suite, so they seldom wait for the same kernel to be compiled.
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
PROMPT ?= Explain in a short paragraph why the sky is blue.

.PHONY: demo test test-arm guarded lint api bench gpu gpu-present gpu-smoke gpu-test gpu-sanitize gpu-bench

demo: $(VENV)/installed
	$(BIN)/octavo generate "$(PROMPT)"

# make test ARGS='-m "not nvrtc and not process"' leaves out the slowest tests.
test: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

# The CPU kernels' tests again, and then uneven shares of a model, with every array against an unmapped page.
guarded: $(VENV)/installed-dev
	OCTAVO_TEST_GUARDS=1 $(PYTEST) -m "not (cuda or nvrtc or model or process or unguarded) or guarded" $(ARGS)

# The kernels' tests on aarch64, in QEMU. The host compiles the kernels, unless ARM_COMPILER is empty.
ARM_COMPILER ?= $(BIN)/python
ARM_TESTS ?= $(patsubst %,tests/test_%.py,arm quantize linear weight_formats grouped attention_random \
    attention_bits attention_integers packed wide_heads transformer)

test-arm: build/arm/python
	OCTAVO_TEST_COMPILER=$(ARM_COMPILER) build/arm/python -m pytest -p tests.arm.plugin -m "not (cuda or process)" \
	    $(ARM_TESTS) $(ARGS)

build/arm/python: tests/arm/set-up $(VENV)/installed
	tests/arm/set-up build/arm $(BIN)/python numpy ml_dtypes filelock safetensors pytest hypothesis

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p octavo

api: $(VENV)/installed-dev
	$(BIN)/python -m docs.reference

# The two variables pin OpenBLAS to an old kernel where they are set, which would weaken NumPy as a peer.
bench: $(VENV)/installed-bench
	mkdir -p build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest bench --benchmark-json=build/bench.json $(ARGS)
	$(BIN)/python -m bench.report build/bench.json $(if $(ARGS),,docs/benchmarks.md)

# For a machine with a GPU. It installs nothing: $(PYTHON) must have CuPy, pytest-xdist and a CUDA build of PyTorch.
GPU_PYTEST = OCTAVO_TEST_CUDA=gpu $(PYTHON) -m pytest -q -m "cuda and not model"
GPU_REPORT ?= build/gpu-benchmarks.md
GPU_WORKERS ?= 8
SANITIZED = tests/test_linear.py tests/test_attention.py tests/test_cuda_kernels.py tests/test_cuda_formats.py \
    -k "every_kernel or split or ragged or fused_norm"

gpu: gpu-present
	$(MAKE) --keep-going -j1 gpu-smoke gpu-test gpu-sanitize gpu-bench

gpu-present:
	@$(PYTHON) -c "import octavo; octavo.KVCache(1, 1, 16, 16, device='cuda')"

gpu-smoke: gpu-present
	$(GPU_PYTEST) tests/test_linear.py tests/test_attention.py -k "every_kernel and float16-8 or every_kernel and 128-False-None"

gpu-test: gpu-present
	$(GPU_PYTEST) -n $(GPU_WORKERS) $(ARGS)

gpu-sanitize: gpu-present
	status=0; for tool in memcheck racecheck synccheck; do \
	    OCTAVO_TEST_CUDA=gpu compute-sanitizer --tool $$tool --error-exitcode 1 \
	        $(PYTHON) -m pytest -q -m cuda $(SANITIZED) || status=1; \
	done; exit $$status

gpu-bench: gpu-present
	mkdir -p $(dir $(GPU_REPORT))
	$(PYTHON) -m bench.gpu $(GPU_REPORT) $(ARGS)

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/installed-dev $(VENV)/installed-bench: $(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
