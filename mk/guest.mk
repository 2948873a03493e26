# An emulated machine with a Docker engine, in which the system tests run the compose files.
# Building it needs root, and Debian's e2fsprogs and xz-utils.
system: .cache/guest/installed

.cache/guest/installed: tests/system/guest/build.py tests/system/guest/init
	PYTHONPATH=. $(PYTHON) $< $(@D)
	@touch $@
