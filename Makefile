# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Two test files at a time, with a thread each: threads that wait for a core slow a model severalfold.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
PACKAGE := build/package/omnistage
FOLDERS := orchestrator stages transport workers stage_configs
LLAMA_CPP := 9222
# What the system tests need besides Python, unless it is on PATH.
PROGRAMS := $(if $(shell command -v llama-server),,.venv/.llama.cpp-$(LLAMA_CPP))

.PHONY: run test docs lint bytecode test-system bench bench-peers chaos

run: .venv/.run
	$(BIN)/omnistage run quickstart \
		"a lighthouse under the stars" \
		"camels crossing the dunes at noon" \
		"birds waking up in the oaks" \
		"snowy peaks at sunset"

test: lint bytecode
	$(PYTEST) -m "not system"

# mypy and import-linter need the folders laid out as the one package that they install as.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(PACKAGE) && mkdir -p $(PACKAGE) && cp -Rp api/. $(FOLDERS) $(PACKAGE)
	MYPYPATH=$(dir $(PACKAGE)) $(BIN)/mypy -p omnistage -p training -p benchmarks -m docs.reference
	PYTHONPATH=$(dir $(PACKAGE)) $(BIN)/lint-imports --no-cache

# The tests start hundreds of processes, which under PYTHONDONTWRITEBYTECODE would each compile it.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q api $(FOLDERS)

test-system: bytecode $(PROGRAMS)
	$(PYTEST) -m system

docs: .venv/.run
	$(BIN)/python docs/reference.py

bench: .venv/.run
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: .venv/.bench $(PROGRAMS)
	$(BIN)/python -m benchmarks.peers $(ARGS)

chaos: .venv/.run
	$(BIN)/python -m benchmarks.chaos $(ARGS)

.venv/.run: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time, this takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.run
	$(PIP) --editable ".[dev]"
	touch $@

.venv/.bench: .venv/.run
	$(PIP) --editable ".[bench]"
	touch $@

.venv/.llama.cpp-$(LLAMA_CPP): | .venv/.run
	@command -v micromamba >/dev/null || { \
		echo "The system tests need llama-server on PATH, or micromamba to install it."; exit 1; }
	rm -rf .venv/programs
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/programs" \
		--override-channels --channel conda-forge "llama.cpp=$(LLAMA_CPP)=cpu*"
	touch $@
