PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PROMPT ?= Explain in a short paragraph why the sky is blue.

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/octavo generate "$(PROMPT)"

# make test ARGS='-m "not nvrtc and not process"' leaves out the slowest tests.
test: $(VENV)/installed-dev
	$(BIN)/python -m pytest $(ARGS)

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
