# The five commands at both ends of what pyproject.toml admits. Each run installs afresh.
.PHONY: versions versions-lowest versions-newest

VERSIONS := $(CURDIR)/.cache/versions

# $(call new-python,FOLDER,VERSION)
define new-python
	@command -v micromamba >/dev/null || { echo "error: installing Python needs micromamba" >&2; exit 1; }
	rm -rf "$(VERSIONS)/$(1)"
	micromamba create --yes --quiet --prefix "$(VERSIONS)/$(1)" --channel conda-forge "$(2)" pip
endef

# $(call install-in,FOLDER) REQUIREMENTS
install-in = "$(VERSIONS)/$(1)/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore

versions: versions-lowest versions-newest

versions-lowest:
	$(call new-python,lowest,$$($(PYTHON) mk/lowest.py python))
	$(PYTHON) mk/lowest.py packages >"$(VERSIONS)/lowest/pins.txt"
	$(call install-in,lowest) --requirement "$(VERSIONS)/lowest/pins.txt"
	$(call install-in,lowest) --constraint "$(VERSIONS)/lowest/pins.txt" --no-build-isolation '.[all]'
	PYTHONPATH=tests "$(VERSIONS)/lowest/bin/python" -m versions.commands

versions-newest:
	$(call new-python,newest,python>=3.14)
	$(call install-in,newest) '.[all]'
	PYTHONPATH=tests "$(VERSIONS)/newest/bin/python" -m versions.commands
