# Each target does all of its own set-up.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# -P keeps the repository's root off the path, where folders such as gateway/ would shadow other modules.
BENCH := PYTHONPATH=benchmarks:tests $(BIN)/python -P
FOLDERS := cli client contract gateway host scheduler store tasks worker
TORCH := torch==2.13.0
GPU := $(if $(shell $(PYTHON) -I host/gpus.py 2>/dev/null),yes)
# Another package index for torch, for a GPU or driver that PyPI's build doesn't support. See docs/gpu.md.
TORCH_INDEX ?=
# A folder of labelled speech, for the tests and benchmarks that need one. docs/development.md has its layout.
SPEECH ?=
SEED ?= 1
# For image-check; see docs/deploying.md. BASE replaces the Dockerfile's base, and BUILDER is docker, podman or buildah.
export BASE BUILDER BUILD_FLAGS RUN_FLAGS
# The environment that has the lowest version of each direct dependency.
LOWEST := build/lowest
LOWEST_TORCH = $(shell sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
LOWEST_TESTS := tests/checks/lowest_versions.py tests/host/test_settings_loader.py tests/client/formats tests/worker/text
UV_PIP := UV_HTTP_TIMEOUT=300 $(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python
SENTENCE := The weather is lovely this morning, so we are walking to the market.
# The number of pytest processes. Most tests wait for other processes, so it may exceed the number of cores.
JOBS ?= 3
SUITES := $(addprefix bench-,transcription parakeet options feeding feeding-speech features speakers redaction personal-data speech kokoro kokoro-precision chat live batches gateway residency scheduling simulation capacity sharing scale)

.PHONY: demo test chaos lint image-check lowest-check gpu-check gpu-kit bench $(SUITES) clean

demo: $(VENV)/.installed
	$(BIN)/speechfleet speak "$(SENTENCE)" --out build/demo.mp3
	$(BIN)/speechfleet transcribe build/demo.mp3 --unit asr-fast

# Compile first: tests start many processes, and each would compile the source again if bytecode caching is off.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q $(FOLDERS) tests/rig
	$(BIN)/python -P -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(if $(SPEECH),--speech="$(SPEECH)") $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -P -m pytest tests/test_chaos.py -s --chaos-jobs=2000 --chaos-seed=$(SEED)

lint: $(VENV)/.dev build/src
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/src && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p speechfleet
	PYTHONPATH=build/src $(BIN)/lint-imports --cache-dir build/import-linter

image-check: $(VENV)/.dev
	$(BIN)/python -P -m pytest --verbose --capture=no tests/checks/image.py $(ARGS)

# Old versions give deprecation warnings, which would fail the other tests. conda-forge's torch needs its own C++
# library, and a wheel from PyPI might load the system's older one first. uv compiles no bytecode, so the run does.
lowest-check: $(LOWEST)/.ready
	LD_LIBRARY_PATH=$(abspath $(LOWEST))/lib PYTHONDONTWRITEBYTECODE= \
		$(LOWEST)/bin/python -P -m pytest -W ignore $(LOWEST_TESTS) $(ARGS)

# The prerequisites are made in the recipe, so that a machine with no GPU fails before it installs anything.
gpu-check:
	@$(if $(GPU),,echo 'There is no NVIDIA GPU here that CUDA can use. Check nvidia-smi.' >&2; exit 1)
	$(MAKE) $(VENV)/.dev $(VENV)/.bench
	$(BENCH) -m gpu.check $(if $(SPEECH),--speech="$(SPEECH)") $(ARGS)

gpu-kit: $(VENV)/.dev $(VENV)/.bench
	$(BENCH) -m gpu.kit $(if $(SPEECH),--speech="$(SPEECH)") $(ARGS)

bench: $(SUITES)

bench-transcription: $(VENV)/.bench
	$(BIN)/python -m compileall -q $(FOLDERS)
	$(BENCH) benchmarks/transcription.py "$(SPEECH)" $(ARGS)

bench-parakeet: $(VENV)/.bench
	$(BENCH) benchmarks/parakeet.py "$(SPEECH)" $(ARGS)

bench-feeding: $(VENV)/.bench
	$(BENCH) benchmarks/feeding.py "$(SPEECH)" $(ARGS)

bench-options: $(VENV)/.bench
	$(BENCH) benchmarks/options.py "$(SPEECH)" $(ARGS)

bench-feeding-speech: $(VENV)/.bench
	$(BENCH) benchmarks/feeding_speech.py $(ARGS)

bench-kokoro-precision: $(VENV)/.bench
	$(BENCH) benchmarks/kokoro_precision.py $(ARGS)

bench-features: $(VENV)/.bench
	$(BENCH) benchmarks/features.py "$(SPEECH)" $(ARGS)

bench-speakers: $(VENV)/.bench
	$(BENCH) benchmarks/speakers.py "$(SPEECH)" $(ARGS)

bench-redaction: $(VENV)/.installed
	$(BENCH) benchmarks/redaction.py $(ARGS)

bench-personal-data: $(VENV)/.installed
	$(BENCH) benchmarks/personal_data.py $(ARGS)

bench-speech: $(VENV)/.installed
	$(BENCH) benchmarks/speech.py $(ARGS)

bench-kokoro: $(VENV)/.bench
	$(BENCH) benchmarks/kokoro.py "$(SPEECH)" $(ARGS)

bench-chat: $(VENV)/.installed
	$(BENCH) benchmarks/chat.py

bench-live: $(VENV)/.bench
	$(BENCH) benchmarks/live.py "$(SPEECH)" $(ARGS)

bench-batches: $(VENV)/.installed
	$(BENCH) benchmarks/batches.py "$(SPEECH)" $(ARGS)

bench-gateway: $(VENV)/.bench
	$(BENCH) benchmarks/gateway.py "$(SPEECH)" $(ARGS)

bench-residency: $(VENV)/.installed
	$(BIN)/python tests/rig/sample.py build/sample.wav
	$(BENCH) benchmarks/residency.py build/sample.wav

bench-scheduling: $(VENV)/.installed
	$(BENCH) benchmarks/scheduling.py $(ARGS)

bench-simulation: $(VENV)/.installed
	$(BENCH) benchmarks/simulation.py

bench-capacity: $(VENV)/.installed
	$(BENCH) benchmarks/capacity.py

bench-sharing: $(VENV)/.dev
	$(BENCH) benchmarks/sharing.py

bench-scale: $(VENV)/.bench
	$(BENCH) benchmarks/scale.py "$(SPEECH)" $(ARGS)

clean:
	rm -rf $(VENV) build speechfleet.egg-info

# PyPI's torch for Linux brings gigabytes of CUDA, so without a GPU the CPU build is taken: from wherever pip
# is set up to look, else from PyTorch's own index. An older pip, such as Debian 12's, can't install from there.
$(VENV)/.torch:
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=23.2.1'
ifeq ($(shell uname)$(GPU),Linux)
	$(PIP) '$(TORCH)+cpu' 2>/dev/null || $(PIP) '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu
else
	$(PIP) '$(TORCH)' $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)')
endif
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml
	$(PIP) --editable '.[all]'
	$(BIN)/python -m compileall -q $(FOLDERS)
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable '.[worker,dev]'
	touch $@

# faster-whisper, a peer, needs cuBLAS 12 on a GPU, and torch brings 13.
$(VENV)/.bench: $(VENV)/.installed
	$(PIP) --editable '.[worker,bench]' $(if $(GPU),nvidia-cublas-cu12)
	touch $@

# The oldest Python and torch come from conda-forge, since PyPI's torch for Linux brings gigabytes of CUDA.
# --upgrade makes uv choose afresh the versions of what came with torch.
$(LOWEST)/.ready: $(VENV)/.dev
	rm -rf $(LOWEST)
	$(BIN)/python -P -m speechfleet.client.embedded.redis_server $(abspath $(LOWEST)) 'pytorch $(LOWEST_TORCH).* cpu_*_py311_*'
	echo torch | $(UV_PIP) --resolution lowest-direct --upgrade --excludes /dev/stdin --editable '.[all]'
	$(UV_PIP) hypothesis pytest pytest-timeout
	touch $@

# mypy and import-linter can't follow setuptools' package-dir, so they get the package as a tree of links.
build/src:
	mkdir -p $@/speechfleet
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder $@/speechfleet/$$folder; done
