import pytest

from servers import real
from underseal_sandbox import Sandbox

_CACHING = {"--no-enable-prefix-caching": False, "--enable-prefix-caching": None}


@pytest.fixture(scope="session", params=real.SERVERS)
def server(request):
    with real.serve(request.param, _CACHING if request.param == "vllm" else {}) as running:
        yield running


@pytest.fixture
def service(server):
    options = {"model": real.MODEL, "server": server.name, "slots": real.SLOTS, "relay_rate": 0}
    with Sandbox(backend=server.origin, **options) as sandbox:
        yield sandbox
