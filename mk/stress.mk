# Load and faults on loopback, with each party a process. docs/limits.md has the results.
.PHONY: stress stress-short

stress: $(VENV)/tools-installed
	$(BIN)/pytest -q tests/stress --long

stress-short: $(VENV)/tools-installed
	$(BIN)/pytest -q tests/stress
