# Playwright drives the Chromium on PATH (Debian: chromium) for the status page's test.
interop: .cache/browser/installed

.cache/browser/installed: $(VENV)/tools-installed
	$(BIN)/pip install --quiet playwright==1.66.1
	@mkdir -p $(@D) && touch $@
