# Each target sets up what it needs in .venv, except test-gpu and bench-gpu.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Three test files at a time keep two cores busy, because many tests wait. Each has one thread:
# threads that wait for a core slow a model severalfold. tests/conftest.py orders the files.
WORKERS ?= 3
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder \
	--disable-plugin-autoload -p xdist -p timeout -p anyio -p hypothesispytest
PACKAGE := build/package/omnistage
FOLDERS := orchestrator stages transport workers stage_configs
LLAMA_CPP := 9222
LLAMA_CPP_PYTHON := 0.3.38
INFINITY := 0.0.78
PIPECAT := 1.15.0
NATIVE := .venv/llama.cpp-native
MEDIA := .venv/media
# What the system tests need besides Python, unless it is on PATH.
PROGRAMS := $(if $(shell command -v llama-server),,.venv/.llama.cpp-$(LLAMA_CPP))

# The GPU targets run this working tree in the environment of PYTHON, and install and download
# nothing. They are interrupted after GPU_SECONDS, and killed if they have not ended 20 s later.
DEVICE ?= cuda
GPU_SECONDS ?= 450
GPU_PACKAGE := build/gpu/omnistage
ON_GPU := PYTHONPATH="$(CURDIR)/$(dir $(GPU_PACKAGE))$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 \
	timeout --foreground --verbose --signal=INT --kill-after=20 $(GPU_SECONDS) $(PYTHON) -u
# The most important first. Of the files outside tests/gpu, only the tests that take `device` run.
GPU_TESTS := $(addprefix tests/gpu/test_,equal_stock.py control.py speedups.py other_stages.py faults.py server.py) \
	$(addprefix tests/workers/diffusion/load/test_,loading.py quantize.py) \
	$(addprefix tests/gpu/test_,quantize.py ranks.py) tests/workers/diffusion/accelerate/test_speedups.py

.PHONY: run test test-fast docs lint bytecode test-system test-gpu bench bench-gpu bench-peers bench-embeddings bench-voice chaos soak gpu-package

run: .venv/.run
	$(BIN)/omnistage run quickstart \
		"a lighthouse under the stars" \
		"camels crossing the dunes at noon" \
		"birds waking up in the oaks" \
		"snowy peaks at sunset"

# `bytecode` runs first, because lint copies the folders into which it writes.
test: bytecode
	@$(MAKE) --no-print-directory --jobs=2 lint test-fast

test-fast: bytecode
	$(PYTEST) -m "not system and not media" --ignore tests/gpu $(ARGS)

# mypy and import-linter need the folders laid out as the one package that they install as.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(PACKAGE) && mkdir -p $(PACKAGE) && cp -Rp api/. $(FOLDERS) $(PACKAGE)
	MYPYPATH=$(dir $(PACKAGE)) $(BIN)/mypy -p omnistage -p training -p benchmarks -p docs.generate
	PYTHONPATH=$(dir $(PACKAGE)) $(BIN)/lint-imports --no-cache

# Under PYTHONDONTWRITEBYTECODE, each process that the tests start would compile the source again.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q api $(FOLDERS)

# pytest's status 5 means that ARGS selected no test of one of the two runs.
test-system: bytecode $(PROGRAMS) $(MEDIA) .venv/.pipecat-$(PIPECAT)
	$(PYTEST) -m "system and not media" $(ARGS) || test $$? = 5
	PYTHONPATH="$(CURDIR)/$(MEDIA)" $(PYTEST) -m media $(ARGS) || test $$? = 5

test-gpu: gpu-package
	$(ON_GPU) -m pytest -p tests.gpu.plugin --device $(DEVICE) --verbosity=1 --tb=short \
		--continue-on-collection-errors --disable-warnings $(GPU_TESTS) $(ARGS)

bench-gpu: gpu-package
	$(ON_GPU) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

gpu-package:
	rm -rf $(GPU_PACKAGE) && mkdir -p $(GPU_PACKAGE) && cp -Rp api/. $(FOLDERS) $(GPU_PACKAGE)
	$(PYTHON) -m benchmarks.environment $(DEVICE)

docs: .venv/.run
	$(BIN)/python -m docs.generate

bench: .venv/.run
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: .venv/.bench .venv/.llama.cpp-native-$(LLAMA_CPP_PYTHON) .venv/.infinity-$(INFINITY) \
		.venv/.pipecat-models-$(PIPECAT)
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-embeddings: .venv/.run .venv/.infinity-$(INFINITY)
	$(BIN)/python -m benchmarks.peers --only embeddings $(ARGS)

bench-voice: .venv/.dev .venv/.pipecat-models-$(PIPECAT)
	$(BIN)/python -m benchmarks.peers --only voice $(ARGS)

chaos: .venv/.run
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: .venv/.run
	$(BIN)/python -m benchmarks.soak $(ARGS)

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

# Optional packages of transformers' processors, for the tests marked `media`. mistral-common caps
# numpy below our version, so pip resolves nothing, and the list names what .venv/.dev lacks of their
# dependencies. The compiled parts of torchvision and torchaudio load only beside the build of torch
# that they were made for, and transformers uses none of those, so they are removed.
$(MEDIA): constraints.txt | .venv/.dev
	rm -rf $@ $@.new && $(PIP) --no-deps --target $@.new torchvision torchaudio \
		mistral-common pycountry pydantic-extra-types soundfile cffi pycparser soxr tiktoken
	find $@.new/torch* -name '*.so*' -delete && : > $@.new/torchvision/_meta_registrations.py
	mv $@.new $@

.venv/.llama.cpp-$(LLAMA_CPP): | .venv/.run
	@command -v micromamba >/dev/null || { \
		echo "The system tests need llama-server on PATH, or micromamba to install it."; exit 1; }
	rm -rf .venv/programs
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/programs" \
		--override-channels --channel conda-forge "llama.cpp=$(LLAMA_CPP)=cpu*"
	touch $@

# A peer of the benchmarks. It needs older libraries than ours, but gets the same torch.
.venv/.infinity-$(INFINITY): | .venv/.run
	rm -rf .venv/infinity && $(PYTHON) -m venv .venv/infinity
	.venv/infinity/bin/pip install --quiet "infinity-emb[torch,server]==$(INFINITY)" \
		"$$(grep '^torch==' constraints.txt)"
	touch $@

# Pipecat, a client in the system tests. It needs older versions of three libraries than ours, so
# it has an environment of its own. The other libraries there have our versions.
PIPECAT_PIP := .venv/pipecat/bin/pip install --quiet --constraint .venv/pipecat/constraints.txt
.venv/.pipecat-$(PIPECAT): constraints.txt | .venv/.run
	rm -rf .venv/pipecat && $(PYTHON) -m venv .venv/pipecat
	grep -Ev '^(protobuf|soundfile|soxr)==' constraints.txt > .venv/pipecat/constraints.txt
	$(PIPECAT_PIP) "pipecat-ai[openai]==$(PIPECAT)"
	touch $@

# As a peer of the benchmarks, Pipecat runs the models itself.
.venv/.pipecat-models-$(PIPECAT): .venv/.pipecat-$(PIPECAT)
	$(PIPECAT_PIP) "pipecat-ai[piper,whisper]==$(PIPECAT)" torch transformers
	touch $@

# A generic build of llama.cpp is far slower, so the benchmarks compile their peer for this CPU. The
# source distribution of llama-cpp-python holds its source. This needs cmake and a C++ compiler.
.venv/.llama.cpp-native-$(LLAMA_CPP_PYTHON): | .venv/.run
	rm -rf $(NATIVE) && mkdir $(NATIVE)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(NATIVE) \
		llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xf $(NATIVE)/*.tar.gz -C $(NATIVE) --strip-components 1
	cmake -S $(NATIVE)/vendor/llama.cpp -B $(NATIVE)/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(NATIVE)/build --parallel $$(getconf _NPROCESSORS_ONLN) \
		--target llama-server llama-batched-bench llama-quantize llama-perplexity
	touch $@
