PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile

.PHONY: demo test lint notebooks benchmark h100

demo: $(VENV)/.base
	$(BIN)/python examples/choose_lambda.py

# Beside other tests, the threads of a small factorisation spin for far longer than they work.
# Without stored bytecode, each process that a test starts spends seconds on its imports.
# Sorted by their number of tests, the slowest files would come last and leave a core idle.
test: export OPENBLAS_NUM_THREADS = 1
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs the notebooks and stores their pictures in them, then draws that of the README's example.
notebooks: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" TQDM_MININTERVAL=3600 jupyter execute --inplace notebooks/*.ipynb
	(sed -n '/^```python/,/^```$$/{/^```/!p}' README.md; echo 'plt.savefig("docs/first_call.png")') | $(BIN)/python

# Runs the benchmark, or the suites in SUITES, then rewrites the docs' tables, even after a failure.
benchmark: $(VENV)/.test
	$(BIN)/python -m benchmarks $(SUITES); status=$$?; \
	$(BIN)/python -m benchmarks --publish && exit $$status

# Compiles the large searches for an H100, which need not be present. CUDA's wheels take 3 GB.
h100: build/h100/.cuda
	build/h100/bin/python -m benchmarks h100 --output build/h100/results

build/h100/.cuda: pyproject.toml
	$(PYTHON) -m venv build/h100
	build/h100/bin/pip install --quiet --editable '.[cuda13]'
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable '.[test]'
	touch $@
