# Peers for the token tests: Cloudflare's privacypass-ts (Node.js 20 or later) and a Valkey server.
interop: .cache/privacypass/peer.mjs .cache/valkey/installed

.cache/privacypass/installed: tests/interop/privacypass/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# Node looks for packages beside the script that imports them.
.cache/privacypass/peer.mjs: tests/interop/privacypass/peer.mjs .cache/privacypass/installed
	cp $< $@

.cache/valkey/installed:
	@command -v micromamba >/dev/null || { echo "error: installing Valkey needs micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge valkey-server=9.1.0
	@touch $@
