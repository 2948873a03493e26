# The npm package `yaml`, which stands for SecretVM's rewriting of a compose file. Needs Node.js.
interop: .cache/yaml/deploy.mjs

.cache/yaml/installed: tests/interop/yaml/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# Node looks for packages beside the script that imports them.
.cache/yaml/deploy.mjs: tests/interop/yaml/deploy.mjs .cache/yaml/installed
	cp $< $@
