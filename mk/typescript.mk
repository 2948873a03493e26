# The npm package in typescript/. Needs Node.js 20.19 or later, and Chromium on PATH.
.PHONY: typescript typescript-build typescript-fuzz typescript-rules

TYPESCRIPT_TOOLS := typescript/node_modules/.package-lock.json
RULES := PYTHONPATH=typescript $(BIN)/python -m rules

typescript: $(VENV)/tools-installed typescript-build
	$(RULES) --check
	cd typescript && npm run --silent typecheck
	cd typescript && npm run --silent lint
	cd typescript && npm test --silent

typescript-build: $(TYPESCRIPT_TOOLS)
	@cd typescript && npm run --silent build

bench bench-quick: typescript-build

# Each parser for FUZZ_SECONDS, from a new seed unless FUZZ_SEED is set.
typescript-fuzz: $(TYPESCRIPT_TOOLS)
	cd typescript && FUZZ_SECONDS=$(FUZZ_SECONDS) nice -n 19 npm test --silent -- fuzz -t "$(TARGET)"

# Writes typescript/src/generated from the Python objects.
typescript-rules: $(VENV)/installed
	$(RULES)

$(TYPESCRIPT_TOOLS): typescript/package-lock.json
	cd typescript && npm ci --silent --no-audit --no-fund --ignore-scripts
