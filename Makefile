PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
WORKERS ?= logical
# Each worker starts on its own part of the suite, so they seldom wait for the same kernel to be compiled.
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
PROMPT ?= Explain in a short paragraph why the sky is blue.

.PHONY: demo test guarded lint bench

demo: $(VENV)/installed
	$(BIN)/octavo generate "$(PROMPT)"

# make test ARGS='-m "not nvrtc and not process"' leaves out the slowest tests.
test: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

# The CPU kernels' tests again, and then uneven shares of a model, with every array against an unmapped page.
guarded: $(VENV)/installed-dev
	OCTAVO_TEST_GUARDS=1 $(PYTEST) -m "not (cuda or nvrtc or model or process or unguarded) or guarded" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p octavo

# The two variables pin OpenBLAS to an old kernel where they are set, which would weaken NumPy as a peer.
bench: $(VENV)/installed-bench
	mkdir -p build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest bench --benchmark-json=build/bench.json $(ARGS)
	$(BIN)/python -m bench.report build/bench.json $(if $(ARGS),,docs/benchmarks.md)

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/installed-dev $(VENV)/installed-bench: $(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
