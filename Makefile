PYTHON ?= python3
BIN := .venv/bin
# The tests' models are too small to use a second thread, so run processes instead.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
# uv installs no bytecode, so without a cache every new process would compile torch again.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo bench test test-quick gpu-check lint docs

demo: .venv/demo.stamp
	$(BIN)/dac demo $(ARGS)

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

test: .venv/test.stamp
	$(PYTEST) $(ARGS)

test-quick: .venv/test.stamp
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not download" $(ARGS)

gpu-check: .venv/test.stamp
	$(BIN)/python -m benchmarks gpu --only steps attacks tests

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/test.stamp
	$(BIN)/python docs/reference.py

.venv/bench.stamp: EXTRAS := [bench]
.venv/test.stamp: EXTRAS := [test]
.venv/lint.stamp: EXTRAS := [test,lint]

# --no-deps skips torchattacks' pin of an old requests. dac brings its other dependencies.
.venv/%.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e ".$(EXTRAS)"
	$(INSTALL) --no-deps "torchattacks>=3.5.1"
	touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("dac needs Python 3.15 or later. Run make with PYTHON=python3.15." if sys.version_info < (3, 15) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
