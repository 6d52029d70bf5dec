PYTHON ?= python3
BIN := .venv/bin
CPU_TESTS := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/test_gpu.py
# Python must cache what pip does not compile below, or every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint benchmark

demo: .venv/installed
	$(BIN)/proxygen run digits --out runs/digits

test: .venv/installed-dev
	$(BIN)/pytest --quiet --gpu tests/test_gpu.py
	$(CPU_TESTS) -m "not slow"

test-slow: .venv/installed-dev
	$(CPU_TESTS) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

# Most of the installed modules are never imported, so pip need not compile them.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch .venv/installed $@
