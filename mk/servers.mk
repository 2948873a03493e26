# The real llama.cpp, Ollama and vLLM, on a CPU and a tiny model. Needs micromamba and namespaces.
.PHONY: servers servers-long

REQUESTS ?= 5000
SERVERS := .cache/llm/llama/bin/llama-server $(addprefix .cache/servers/,ollama/bin/ollama vllm/installed tiny/model.gguf)
# They call home by default, so they get a network with nothing but loopback, and no variables.
ALONE := unshare --map-root-user --net sh -c 'ip link set lo up && exec env -i PATH=/usr/bin:/bin PYTHONPATH=tests "$$@"' sh

servers: $(VENV)/tools-installed $(SERVERS)
	$(ALONE) $(BIN)/pytest -q tests/servers

servers-long: $(VENV)/tools-installed $(SERVERS) .cache/servers/tinier/model.gguf
	$(ALONE) $(BIN)/python -m servers.survival $(REQUESTS) $(ONLY)

.cache/servers/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/servers/ollama --channel conda-forge 'ollama=0.24.0=cpu*'

# Without its own dependencies, most of which are for GPUs.
.cache/servers/vllm/installed: tests/servers/vllm-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@

.cache/servers/tiny/model.gguf: mk/tiny_model.py | .cache/llm/smollm2.gguf
	.cache/llm/venv/bin/python $< $(@D)

.cache/servers/tinier/model.gguf: mk/tiny_model.py | .cache/llm/smollm2.gguf
	.cache/llm/venv/bin/python $< $(@D) 4096
