import warnings
from contextlib import ExitStack
from functools import partial

import pytest

from support.containers import inputs, lock
from support.data import ROOT
from system.building import copy_source, make_images
from system.guest.machine import Guest
from system.guest.node import Site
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


@pytest.fixture(scope="session")
def servers():
    with Servers() as running:
        yield running


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    return Registry(tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="session")
def boot(servers, registry, tmp_path_factory):
    """Boots a guest that can pull from `registry`. It runs as long as the fixture of `request`."""
    port = servers.serve(registry.handle)

    def boot(request, name, outward=None):
        guest = Guest(tmp_path_factory.mktemp(name), {PORT: port} | (outward or {}))
        request.addfinalizer((stack := ExitStack()).close)
        _guests.append(stack.enter_context(guest))
        stack.callback(_guests.remove, guest)
        return guest

    return boot


@pytest.fixture(scope="session")
def site(request, servers, registry, boot, images, tmp_path_factory):
    """Both platforms' nodes use it, which saves two boots and each image's pull."""
    return Site(servers, registry, partial(boot, request), images, tmp_path_factory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "boot" in item.fixturenames:
        report.sections += [(f"The guest {guest.name}", guest.diagnosis()) for guest in _guests]
    return report
