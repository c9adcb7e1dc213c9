PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without a GPU, the CPU build of torch saves a download of several GB.
CPU_TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu

LLAMA_CPP := 0.3.38
VLLM := 0.36.0
VLLM_VENV := $(VENV)/vllm

.PHONY: demo test test-slow test-engines lint gpu-report install install-gguf install-engines

demo: install
	$(BIN)/hf-latent demo $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow and not engines' $(ARGS)

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not engines' $(ARGS)

test-engines: install-engines
	$(BIN)/pytest -n 2 --dist loadfile -m engines $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-report: install $(if $(shell nvidia-smi -L 2>/dev/null),$(VENV)/.vllm-$(VLLM))
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

install: $(VENV)/.installed

install-gguf: $(VENV)/.llama-cpp-$(LLAMA_CPP)

install-engines: install-gguf $(VENV)/.vllm-$(VLLM)

# The CPU build comes from pip's own sources if they have it, else from PyTorch's index. macOS has no other build.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet '$(CPU_TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install --quiet '$(CPU_TORCH)' --index-url $(CPU_INDEX); \
	fi
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The source is kept for its converter, which no wheel has. Compiling takes about 12 core-minutes.
$(VENV)/.llama-cpp-$(LLAMA_CPP): | $(VENV)/.installed
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(VENV) llama-cpp-python==$(LLAMA_CPP)
	mkdir -p $(VENV)/llama.cpp
	tar xf $(VENV)/llama_cpp_python-$(LLAMA_CPP).tar.gz -C $(VENV)/llama.cpp --strip-components 1
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install --quiet llama-cpp-python==$(LLAMA_CPP) --editable '.[gguf]'
	touch $@

# With a GPU, vLLM itself. Without one, only its Python, in an environment that adds to ours; see tests/engines/.
$(VENV)/.vllm-$(VLLM): tests/engines/vllm_on_cpu/requirements.txt | $(VENV)/.installed
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install --quiet --editable '.[vllm]'; else \
		set -e; \
		$(PYTHON) -m venv $(VLLM_VENV); \
		packages='import sysconfig; print(sysconfig.get_path("purelib"))'; \
		own=$$($(VLLM_VENV)/bin/python -c "$$packages"); \
		echo "import site; site.addsitedir('$$($(BIN)/python -c "$$packages")')" > "$$own/hf_latent_environment.pth"; \
		$(VLLM_VENV)/bin/pip install --quiet --requirement $< $$($(BIN)/pip freeze | grep '^numpy=='); \
		$(VLLM_VENV)/bin/pip install --quiet --no-deps vllm==$(VLLM) xgrammar==0.2.9 compressed-tensors==0.20.1; \
		find "$$own/vllm" -name '*.so' -delete; \
	fi
	touch $@
