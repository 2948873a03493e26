# dstack's own SDK, which checks the sandbox's stand-in for the guest agent.
interop: .cache/dstack-sdk/installed

# It also asks for `asyncio`, an obsolete copy of the standard module, so its needs are named here.
.cache/dstack-sdk/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps dstack-sdk==0.5.4
	$(@D)/bin/pip install --quiet --no-warn-conflicts httpx pydantic cryptography eth-keys eth-utils
	@touch $@
