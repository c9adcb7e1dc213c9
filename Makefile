PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without a GPU, the CPU build of torch saves a download of several GB.
CPU_TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu

.PHONY: demo test test-slow lint gpu-report install

demo: install
	$(BIN)/hf-latent demo $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow' $(ARGS)

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-report: install
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

install: $(VENV)/.installed

# The CPU build comes from pip's own sources if they have it, else from PyTorch's index. macOS has no other build.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet '$(CPU_TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install --quiet '$(CPU_TORCH)' --index-url $(CPU_INDEX); \
	fi
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
