"""Real publishers and witnesses for tests."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import time
from contextlib import asynccontextmanager
from functools import partial
from unittest import mock

import httpx
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from support.tlog import ORIGIN, release
from underseal_core.protocol.manifest import Node
from underseal_core.tlog import checkpoint, note
from underseal_core.tlog.keys import KeyType
from underseal_core.verify.witnesses import quorum
from underseal_publisher.log import edits
from underseal_publisher.log.publisher import Publisher
from underseal_publisher.witness.server import witnessing
from underseal_publisher.witness.witness import Witness


def create(directory, **options):
    defaults = {"origin": ORIGIN, "relay": "https://relay.test", "nodes": ["n"]}
    return Publisher.create(directory, **(defaults | options))


def add(publisher, name):
    return publisher.update(partial(edits.add_release, release(name)), [name.encode()])


def revoke(publisher, name):
    return publisher.update(partial(edits.revoke, name))


def grow(publisher, sizes):
    """Appends the entries that make each of `sizes`, quickly, and has the last one cosigned."""
    with mock.patch("os.fsync"):
        for size in sizes:
            publisher.append(partial(replace, nodes=(Node(f"n{size}", "0" * 32),)))
    publisher.cosign().require()


def served(publisher):
    return note.parse((publisher.log_directory / "checkpoint").read_bytes())


def size_in_force(publisher):
    signed = served(publisher)
    quorum(signed, publisher.service().log, int(time.time()))
    return checkpoint.parse(signed).size


@asynccontextmanager
async def remote_witness(directory, name, kind=KeyType.MLDSA44_COSIGNATURE):
    witness = Witness.create(directory / name, name, kind)
    async with witnessing(witness, "127.0.0.1:0") as listener:
        yield witness, (witness.key.vkey, listener.url)


def killed_at(step, work):
    """Runs `work` in a process that is killed before its `step`th sync, rename or removal of a
    folder. Returns False if it finished first."""

    def child():
        steps = itertools.count()

        def trap(call, *args, **options):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **options)

        os.replace, os.rmdir = partial(trap, os.replace), partial(trap, os.rmdir)
        os.fsync = partial(trap, lambda _: None)  # The page cache outlives a process.
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(20)
    process.kill()  # A fork can inherit a lock that another thread held, and wait for ever.
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def fetched(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # Plain HTTP alone.
        return await http.get(url)


async def metrics(port):
    """Returns each sample by its name, without `underseal_`, and its label's value."""
    text = (await fetched(f"http://127.0.0.1:{port}/metrics")).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {
        " ".join([s.name.removeprefix("underseal_"), *s.labels.values()]): s.value for s in samples
    }
