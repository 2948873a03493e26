# The wheel whose hot modules are compiled (docs/images.md). The images hold its files.
.PHONY: wheel wheel-test

# All that reaches compiled code with bad input, or depends on how it cleans up.
WHEEL_TESTS ?= tests/test_compiled.py tests/core/test_bhttp.py tests/core/test_varint.py \
	tests/core/ohttp tests/core/cover tests/core/minimal/test_answers.py tests/net/server \
	tests/net/upstream tests/gateway/test_several.py tests/gateway/backends/test_local.py \
	$(patsubst %,tests/relay/test_%.py,cut_answers forward rate) \
	$(patsubst %,tests/gateway/request/test_%.py,admission broken_answers completing copies \
		endpoint functions memory pace uploads)

wheel: dist/wheel/unpacked

dist/wheel/unpacked: pyproject.toml $(shell find images */underseal*/ -type f -not -name '*.pyc')
	@rm -rf $(@D)
	@$(PYTHON) -m images.wheel
	@$(PYTHON) -m zipfile --extract dist/underseal-*-cp311-*.whl $(@D)
	@touch $@

wheel-test: $(VENV)/tools-installed wheel
	PYTHONPATH="$(CURDIR)/dist/wheel" UNDERSEAL_COMPILED=1 $(BIN)/pytest -q -n 4 $(WHEEL_TESTS)

system: wheel-test
