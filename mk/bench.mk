# What privacy costs, beside peers. Needs Linux, nginx and Node.js. docs/performance.md says more.
.PHONY: bench bench-quick

BENCH_NEEDS := $(VENV)/tools-installed wheel .cache/node/installed .cache/node/bench.mjs .cache/llm/installed

bench: $(BENCH_NEEDS)
	@PYTHONPATH=bench:tests $(BIN)/python -m cost $(ONLY)

# Only shows that every row still runs.
bench-quick: $(BENCH_NEEDS)
	@PYTHONPATH=bench:tests $(BIN)/python -m cost --quick $(ONLY)

.cache/node/bench.mjs: bench/cost/peer.mjs
	@mkdir -p $(@D)
	cp $< $@
