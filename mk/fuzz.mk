# Fuzzing with atheris: every parser, or those in TARGET, each for FUZZ_SECONDS. docs/fuzzing.md says more.
FUZZ_SECONDS ?= 600
FUZZ_JOBS ?= 2

.PHONY: fuzz

fuzz: $(VENV)/tools-installed .cache/atheris/installed
	PYTHONPATH=tests:.cache/atheris nice -n 19 $(BIN)/python -m fuzz.run \
		--seconds $(FUZZ_SECONDS) --jobs $(FUZZ_JOBS) $(TARGET)

.cache/atheris/installed: | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) atheris==3.0.0
	@touch $@
