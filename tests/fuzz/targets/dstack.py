"""dstack's event log, the events in a node's `boot`, and the answer that `inspect` reads."""

import json
from functools import cache

from fuzz.harness import Target, join, printable_errors, public
from fuzz.simulated import factory
from fuzz.targets import inspect
from support.dstack_answer import dstack_answer
from support.evidence import COMPOSE, NOW, REPORT_DATA
from underseal_core.attestation import quote
from underseal_core.schema import digest, from_json, to_json
from underseal_core.workload import dstack
from underseal_core.workload.dstack import events
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image

target = Target(events)

BOOTED = tuple(boot_events(COMPOSE, gpu=True))
IMAGE = dstack_image(gpu=True)


class Software:
    workload, compose_sha256, images, gpu = "dstack", digest(COMPOSE), (IMAGE,), True


def answers():
    return [dstack_answer(BOOTED), *public("attestation/dstack/*.json")]


@target.parser(lambda: [json.loads(answer)["event_log"].encode() for answer in answers()])
@printable_errors()
def event_log(data):
    booted = events.of_rtmr3(events.read_log(data.decode(errors="surrogateescape")))
    assert len(events.replay(booted)) == 96
    assert (events.deviation(booted, digest(COMPOSE), gpu=True) or "").isprintable()


@cache
def machine():
    raw = DstackVm(factory(), "chip", BOOTED, IMAGE).quote(REPORT_DATA)
    return quote.verify(factory().staple(raw, NOW), factory().policy, factory().roots, NOW)


@target.parser(lambda: [to_json(BOOTED)])
@printable_errors()
def boot(data):
    dstack.KIND.accept(machine(), Software, data)
    assert from_json(data, events.Events, "the events") == BOOTED


@target.parser(lambda: [join(answer, collateral()) for answer in answers()])
def saved_answer(data):
    inspect.evidence(data)


def collateral():
    return json.dumps(factory().intel.collateral(NOW)).encode()
