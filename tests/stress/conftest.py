from contextlib import ExitStack

import pytest
import uvloop

from stress.watch import PATIENCE, ran_twice
from support.deployment import Deployment
from underseal._session import relay
from underseal_net.process.lifetime import raise_file_limit

_FIGURES = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="the sizes that docs/limits.md records")


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, ()):
        terminalreporter.write_line(line)


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}  # The load shares its cores with the servers.


@pytest.fixture
def timed(request):
    """Only the long form may assert how long something took."""
    return request.config.getoption("long")


@pytest.fixture
def size(timed):
    return lambda short, long: long if timed else short


@pytest.fixture(autouse=True)
def patient_client(timed, monkeypatch):
    """In the short form, the SDK does not take a busy machine for a hung node or a dead relay."""
    if not timed:
        monkeypatch.setattr(relay, "HUNG", 10)
        monkeypatch.setattr(relay, "OUTAGE", PATIENCE)


@pytest.fixture
def no_random_challenges():
    """Here clients challenge in the background, as they do for users."""


@pytest.fixture
def report(request):
    """Takes figures for the end of the run."""
    lines = request.config.stash.setdefault(_FIGURES, [])
    return lambda text: lines.append(f"{request.node.name}\n    {text}")


@pytest.fixture
def deploy(tmp_path):
    """Whatever else a test shows, no server may hit a fault and no prompt may run twice.

    `reruns` is for a test that breaks a node or the relay under a prompt, which is then sent again.
    """
    raise_file_limit()
    with ExitStack() as stack:

        def start(reruns=False, **options):
            service = stack.enter_context(Deployment(tmp_path, "stress.model", **options))
            stack.callback(check, service, reruns)
            return service

        def check(service, reruns):
            assert reruns or not ran_twice(service)
            for name in ["relay", *service.plan.nodes]:
                assert not {b"internal_error", b"crashed"} & set(service.output(name).split())

        yield start
