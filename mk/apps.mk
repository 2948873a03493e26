# Real apps, each of which follows its recipe in the app guide. Needs root, npm and micromamba.
.PHONY: apps

APPS := .cache/apps
PINS := tests/apps/pins
UV := UV_CACHE_DIR=$(APPS)/uv/cache $(APPS)/uv/bin/uv --quiet
APPS_INSTALLED := $(patsubst %,$(APPS)/%/installed,node js frameworks aider openai-1.109.1 openai-2.20.0)

# The apps call home, so they get a network with nothing but loopback, and no variables.
apps: $(VENV)/tools-installed $(APPS_INSTALLED) .cache/llm/installed
	unshare --net --pid --fork --kill-child --mount-proc \
		sh -c 'ip link set lo up && env -i PATH=/usr/bin:/bin $(BIN)/pytest -q -n 2 tests/apps $(ONLY)'

# $(call apps-python,REQUIREMENTS)
define apps-python
	$(UV) venv --clear --python $(PYTHON) $(@D)
	$(UV) pip install --no-build --python $(@D) $(1)
	@touch $@
endef

# pip takes minutes over these.
$(APPS)/uv/installed: | $(VENV)/installed
	$(BIN)/pip install --quiet --only-binary :all: --upgrade --target $(@D) uv==0.14.0
	@touch $@

# The JavaScript frameworks need a later Node.js than we do.
$(APPS)/node/installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge nodejs=24
	@touch $@

# The install scripts could run the apps, so the links that they would make are made here.
$(APPS)/js/installed: $(PINS)/package.json $(PINS)/package-lock.json
	mkdir -p $(@D)/bin
	cp $^ $(@D)
	cd $(@D) && npm ci --silent --no-audit --no-fund --ignore-scripts
	cd $(@D)/bin && ln -sf ../node_modules/.bin/codex ../node_modules/@anthropic-ai/claude-code-linux-*64/claude \
		../node_modules/opencode-linux-*64/bin/opencode .
	@touch $@

# To change the pins: uv pip compile --no-header --no-annotate frameworks.in -o frameworks.txt
$(APPS)/frameworks/installed: $(PINS)/frameworks.txt pyproject.toml | $(APPS)/uv/installed
	$(call apps-python,$(addprefix --requirement ,$^))

# aider pins all that it needs.
$(APPS)/aider/installed: | $(APPS)/uv/installed
	$(call apps-python,aider-chat==0.86.2)

$(APPS)/openai-%/installed: pyproject.toml | $(APPS)/uv/installed
	$(call apps-python,openai==$* --requirement $<)
