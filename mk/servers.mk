# The real llama.cpp, Ollama and vLLM, on a CPU and a tiny model. Needs micromamba and namespaces.
.PHONY: servers servers-gguf servers-vllm servers-long

REQUESTS ?= 5000
TINY := .cache/servers/tiny/model.gguf
GGUF_SERVERS := .cache/llm/installed .cache/servers/ollama/bin/ollama
# They call home by default, so they get a network with nothing but loopback, and no variables.
ALONE := unshare --map-root-user --net sh -c 'ip link set lo up && exec env -i PATH=/usr/bin:/bin PYTHONPATH=tests "$$@"' sh

# vLLM takes as long to install and start as the rest takes in all.
servers: $(VENV)/tools-installed
	$(MAKE) --jobs 2 --output-sync servers-vllm servers-gguf

servers-vllm: .cache/servers/vllm/installed $(TINY)
	$(ALONE) $(BIN)/pytest -q tests/servers -k vllm

servers-gguf: $(GGUF_SERVERS) $(TINY)
	$(ALONE) $(BIN)/pytest -q tests/servers -k 'not vllm'

servers-long: $(VENV)/tools-installed $(GGUF_SERVERS) .cache/servers/vllm/installed .cache/servers/tinier/model.gguf
	$(ALONE) $(BIN)/python -m servers.survival $(REQUESTS) $(ONLY)

.cache/servers/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/servers/ollama --channel conda-forge 'ollama=0.24.0=cpu*'

# Without its own dependencies, most of which are for GPUs.
.cache/servers/vllm/installed: tests/servers/vllm-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@

$(TINY): mk/tiny_model.py | .cache/llm/smollm2.gguf
	.cache/llm/venv/bin/python $< $(@D)

.cache/servers/tinier/model.gguf: mk/tiny_model.py | .cache/llm/smollm2.gguf
	.cache/llm/venv/bin/python $< $(@D) 4096
