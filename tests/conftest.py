import gc
import os
import secrets
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from msgspec.structs import replace

import underseal_sandbox
from underseal_sandbox.hardware import Factory
from underseal_sandbox.ports import reserved

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERSEAL_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("UNDERSEAL_API_KEY", raising=False)


@pytest.fixture(autouse=True)
def no_random_challenges(monkeypatch):
    """Tests count what crosses the relay, so a client challenges at random only if they ask."""
    monkeypatch.setattr("underseal._session.ahead.MEAN_WAIT", 1e8)
    monkeypatch.setattr("underseal._session.ahead.MEAN_LOOK", 1e8)


_kept_factory = cache(Factory.generate)


@pytest.fixture(autouse=True)
def kept_rsa_keys(monkeypatch):
    """RSA keys are slow to make, so a test's first sandbox reuses AMD's. Any other has its own."""

    def first():
        maker.generate = Factory.generate
        return Factory(replace(_kept_factory()._secrets, seed=secrets.token_bytes(32)))

    maker = SimpleNamespace(generate=first, from_bytes=Factory.from_bytes)
    monkeypatch.setattr("underseal_sandbox.prepare.Factory", maker)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Modules and tests live to the end, so the collector would walk them again and again in vain.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish(session):
    # A skip in CI means that vectors or a peer went missing.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("UNDERSEAL_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nskipped tests count as failures in this run", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def port():
    """Nothing listens there unless the test does."""
    with reserved() as number:
        yield number


@pytest.fixture
def sandbox():
    with underseal_sandbox.Sandbox(relay_rate=0) as running:
        yield running


@pytest.fixture(scope="module")
def shared():
    """For tests that leave it as they found it."""
    with underseal_sandbox.Sandbox(relay_rate=0) as running:
        yield running
