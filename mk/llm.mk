# A real model for tests and the demo: llama.cpp from conda-forge, and SmolLM2 as a GGUF file.
.PHONY: demo-llm

PROMPT ?= What is the capital of France?

interop: .cache/llm/installed

# The prompt goes by the environment, so that the shell never reads it.
demo-llm: export UNDERSEAL_DEMO_PROMPT = $(value PROMPT)
demo-llm: $(VENV)/tools-installed .cache/llm/installed
	@PYTHONPATH=tests $(BIN)/python -m support.llama "$$UNDERSEAL_DEMO_PROMPT"

.cache/llm/installed: .cache/llm/llama/bin/llama-server .cache/llm/smollm2.gguf
	@touch $@

.cache/llm/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "error: installing llama.cpp needs micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/llm/llama --channel conda-forge 'llama.cpp=9222=cpu*'

.cache/llm/smollm2.gguf: mk/smollm2_to_gguf.py
	$(PYTHON) -m venv .cache/llm/venv
	.cache/llm/venv/bin/pip install --quiet gguf==0.19.0 huggingface_hub==2.9.0 ml_dtypes==0.7.0 safetensors==0.8.0
	.cache/llm/venv/bin/python $< $@.part
	mv $@.part $@
