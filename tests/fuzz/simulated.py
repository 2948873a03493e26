"""Simulated hardware that signs whatever a target gives it."""

from functools import cache

from support.data import ROOT
from support.evidence import COMPOSE
from underseal_net.storage import files
from underseal_sandbox.hardware import Factory, Vm

_KEYS = ROOT / ".cache" / "fuzz" / "factory.json"


@cache
def factory():
    """Its keys are kept, so that a corpus or a saved input means the same in the next run."""
    if not _KEYS.exists():
        files.write_atomically(_KEYS, Factory.generate().to_bytes())
    return Factory.from_bytes(_KEYS.read_bytes())


@cache
def vm(platform):
    return Vm(factory(), platform, "chip", COMPOSE)
