# The pinned Ollama and vLLM, for the test that reads their request fields. Neither is run.
interop: .cache/fields/installed

.cache/fields/installed: mk/fields.mk
	rm -rf $(@D)
	micromamba create --yes --quiet --no-deps --prefix $(CURDIR)/$(@D)/ollama --channel conda-forge 'ollama=0.24.0=cpu*'
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) vllm==0.36.0
	@touch $@
