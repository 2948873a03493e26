# ohttp-ts, the Oblivious HTTP peer that we test against. Needs Node.js 20 or later, with npm.
NODE_SCRIPTS := $(patsubst tests/interop/node/%,.cache/node/%,$(wildcard tests/interop/node/*.mjs))

interop: .cache/node/installed

.cache/node/installed: .cache/node/packages-installed $(NODE_SCRIPTS)
	@touch $@

.cache/node/packages-installed: tests/interop/node/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# Node looks for packages beside the script that imports them.
.cache/node/%.mjs: tests/interop/node/%.mjs
	@mkdir -p $(@D)
	cp $< $@
