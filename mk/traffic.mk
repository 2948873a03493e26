# What a relay can learn from sizes and times. docs/traffic-shape.md has the method and the figures.
.PHONY: bench-traffic

bench-traffic: $(VENV)/tools-installed .cache/traffic/smollm2-q8.gguf .cache/traffic/packages/installed
	PYTHONPATH=bench:tests:.cache/traffic/packages OMP_NUM_THREADS=1 $(BIN)/python -m traffic

.cache/traffic/packages/installed: | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) 'scikit-learn>=1.5'
	@touch $@

# Weights of 8 bits are several times faster in small batches.
.cache/traffic/smollm2-q8.gguf: | .cache/llm/installed
	@mkdir -p $(@D)
	.cache/llm/llama/bin/llama-quantize .cache/llm/smollm2.gguf $@.part Q8_0 >/dev/null
	mv $@.part $@
