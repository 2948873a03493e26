# Reproducible images (docs/images.md), and the tools that check the deployment files.
.PHONY: images images-lock reproduce

IMAGES ?= gateway relay publisher client

images:
	@$(PYTHON) -m images.build $(IMAGES) $(if $(WHEEL),--wheel "$(WHEEL)")

images-lock:
	$(PYTHON) -m images.lock

reproduce: $(VENV)/installed
	$(if $(and $(SERVICE),$(REGISTRY),$(RELEASE)),,$(error usage: make reproduce SERVICE=FILE REGISTRY=FILE RELEASE=NAME [LOG=URL]))
	@$(BIN)/python -m images.reproduce --service "$(SERVICE)" --release "$(RELEASE)" $(if $(LOG),--log "$(LOG)") --registry $(REGISTRY)

interop: .cache/docker-compose/installed .cache/kubernetes/installed

.cache/docker-compose/installed:
	@command -v micromamba >/dev/null || { echo "error: installing Docker Compose needs micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge docker-compose=5.5.1
	@touch $@

# It carries Kubernetes' schemas, so the check needs no cluster and no network.
.cache/kubernetes/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet kubernetes-validate==1.37.0
	@touch $@
