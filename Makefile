PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint interop system

demo: $(VENV)/installed
	@$(BIN)/underseal-sandbox demo --workload secretvm --workload dstack

test: $(VENV)/tools-installed
	$(BIN)/pytest -q -n 4

# Other implementations, a browser and a real model. Each file in mk/ installs its own.
interop: $(VENV)/tools-installed
	$(BIN)/pytest -q -n 2 tests/interop

# Installing from a wheel, images and network namespaces. Needs root.
system: $(VENV)/tools-installed
	$(BIN)/pytest -q tests/system

lint: $(VENV)/tools-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Underseal needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[all]'
	@touch $@

$(VENV)/tools-installed: $(VENV)/installed tests/requirements.txt
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	@touch $@

-include mk/*.mk
