# The client on other systems. `make windows` needs Debian's wine, wine64 and binutils, micromamba and root.
.PHONY: lint-systems windows

lint: lint-systems

lint-systems: $(VENV)/tools-installed
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --package underseal
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin --package underseal

windows: $(VENV)/tools-installed .cache/windows/installed
	unshare --net sh -c 'ip link set lo up && $(BIN)/pytest -q tests/system/under_wine.py'

.cache/windows/installed: client/requirements.txt
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --platform win-64 --channel conda-forge python=3.12.14
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary=:all: --platform win_amd64 --python-version 3.12 \
		--target $(@D)/Lib/site-packages --upgrade $$(grep -o '^[a-z][^ ]*' $<) colorama==0.4.6
	# Rust's libraries take random bytes from a DLL that Wine 8 lacks. This one forwards the call.
	printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > $(@D)/random.def
	ld -m i386pep --shared --entry 0 -o $(@D)/bcryptprimitives.dll $(@D)/random.def
	@touch $@
