# Each target does all of its own set-up.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
FOLDERS := cli client contract gateway host scheduler store tasks worker
TORCH := torch==2.13.0
GPU := $(if $(shell $(PYTHON) -I host/gpus.py 2>/dev/null),yes)
# For a GPU or a driver that PyPI's torch doesn't support. docs/gpu.md says which.
TORCH_INDEX ?=
# A folder of labelled speech, for the tests and benchmarks that need one. docs/development.md has its layout.
SPEECH ?=
SEED ?= 1
SENTENCE := The weather is lovely this morning, so we are walking to the market.
# Test processes. Most tests wait for other processes, so there are more than a small machine has cores.
JOBS ?= 3

.PHONY: demo test chaos lint gpu-check gpu-kit bench bench-transcription bench-parakeet bench-feeding bench-speakers bench-redaction bench-speech bench-kokoro bench-chat bench-live bench-batches bench-gateway bench-residency bench-scheduling bench-simulation bench-scale clean

demo: $(VENV)/.installed
	$(BIN)/speechfleet speak "$(SENTENCE)" --out build/demo.mp3
	$(BIN)/speechfleet transcribe build/demo.mp3 --unit asr-fast

# Tests and benchmarks start many processes, which would each compile the source where Python may not keep its bytecode.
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

# It looks for a GPU before it installs anything.
gpu-check:
	@$(if $(GPU),,echo 'There is no NVIDIA GPU here that CUDA can use. Check nvidia-smi.' >&2; exit 1)
	$(MAKE) $(VENV)/.dev $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu_check.py $(if $(SPEECH),--speech="$(SPEECH)") $(ARGS)

gpu-kit: $(VENV)/.dev $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu_kit.py $(if $(SPEECH),--speech="$(SPEECH)") $(ARGS)

bench: bench-transcription bench-parakeet bench-feeding bench-speakers bench-redaction bench-speech bench-kokoro bench-chat bench-live bench-batches bench-gateway bench-residency bench-scheduling bench-simulation bench-scale

bench-transcription: $(VENV)/.bench
	$(BIN)/python -m compileall -q $(FOLDERS)
	$(BIN)/python benchmarks/transcription.py "$(SPEECH)" $(ARGS)

bench-parakeet: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/parakeet.py "$(SPEECH)" $(ARGS)

bench-feeding: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/feeding.py "$(SPEECH)" $(ARGS)

bench-speakers: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/speakers.py "$(SPEECH)" $(ARGS)

bench-redaction: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python benchmarks/redaction.py $(ARGS)

bench-speech: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python benchmarks/speech.py $(ARGS)

bench-kokoro: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/kokoro_speed.py "$(SPEECH)" $(ARGS)

bench-chat: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python benchmarks/chat.py

bench-live: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/live.py "$(SPEECH)" $(ARGS)

bench-batches: $(VENV)/.installed
	$(BIN)/python benchmarks/batches.py "$(SPEECH)" $(ARGS)

bench-gateway: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python benchmarks/front.py "$(SPEECH)" $(ARGS)

bench-residency: $(VENV)/.installed
	$(BIN)/python tests/rig/sample.py build/sample.wav
	$(BIN)/python benchmarks/residency.py build/sample.wav

bench-scheduling: $(VENV)/.installed
	$(BIN)/python benchmarks/scheduling.py $(ARGS)

bench-simulation: $(VENV)/.installed
	$(BIN)/python benchmarks/simulation.py

bench-scale: $(VENV)/.bench
	$(BIN)/python benchmarks/scale.py "$(SPEECH)" $(ARGS)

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

# mypy and import-linter can't follow setuptools' package-dir, so they get the package as a tree of links.
build/src:
	mkdir -p $@/speechfleet
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder $@/speechfleet/$$folder; done
