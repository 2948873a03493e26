import warnings
from contextlib import ExitStack

import pytest

from support.containers import inputs, lock
from support.data import ROOT
from system.building import copy_source, make_images
from system.guest.machine import Guest
from system.guest.registry import PORT, Registry
from system.guest.servers import Servers

_guests = []


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of this tree, with every image built."""
    source = tmp_path_factory.mktemp("source")
    copy_source(ROOT, source)
    try:
        inputs.debs(source / inputs.DEBIAN_LOCK, inputs.CACHE)
    except inputs.Superseded:
        # What is tested here holds for any pins, so an update by Debian does not fail it.
        warnings.warn("Debian has replaced pinned packages: run `make images-lock`", stacklevel=1)
        lock.lock_debian(source / inputs.DEBIAN_LOCK)
    make_images(source, " ".join(inputs.COMPONENTS))
    return source


@pytest.fixture(scope="session")
def images(source):
    return source / "dist" / "images"


@pytest.fixture(scope="module")
def servers():
    with Servers() as running:
        yield running


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return Registry(tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="module")
def boot(servers, registry, tmp_path_factory):
    """Boots a guest that can pull from `registry`. It runs until the module's last test ends."""
    port = servers.serve(registry.handle)
    with ExitStack() as stack:

        def boot(name, outward=None):
            guest = Guest(tmp_path_factory.mktemp(name), {PORT: port} | (outward or {}))
            _guests.append(stack.enter_context(guest))
            return guest

        yield boot
        _guests.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"The guest {guest.name}", guest.diagnosis()) for guest in _guests]
    return report
