# The example chat page, against a sandbox. FAULT=swapped-key shows a refusal.
.PHONY: demo-web

demo-web: $(VENV)/installed typescript-build
	@$(BIN)/python typescript/example/demo.py $(FAULT)
