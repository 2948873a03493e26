# The npm package in typescript/. Needs Node.js 20.19 or later, and Chromium on PATH.
.PHONY: typescript typescript-rules

TYPESCRIPT_TOOLS := typescript/node_modules/.package-lock.json
RULES := PYTHONPATH=typescript $(BIN)/python -m rules

typescript: $(VENV)/tools-installed $(TYPESCRIPT_TOOLS)
	$(RULES) --check
	cd typescript && npm run --silent build
	cd typescript && npm run --silent typecheck
	cd typescript && npm run --silent lint
	cd typescript && npm test --silent

# Writes typescript/src/generated from the Python objects.
typescript-rules: $(VENV)/installed
	$(RULES)

$(TYPESCRIPT_TOOLS): typescript/package-lock.json
	cd typescript && npm ci --silent --no-audit --no-fund --ignore-scripts
