"""Gives Python's verdict on an input of docs/vectors, as docs/protocol.md describes it."""

import tempfile
from base64 import b64decode
from pathlib import Path

import msgspec
from msgspec.structs import replace

from underseal._session.trust import trust_of
from underseal._state.history import History
from underseal_core.attestation import nvidia, quote
from underseal_core.attestation.types import GpuToken, Policy, Quote
from underseal_core.attestation.untrusted import checking
from underseal_core.errors import ConfigError, VerificationError
from underseal_core.protocol import parcel
from underseal_core.protocol.evidence import Evidence, LogEvidence
from underseal_core.protocol.service import Service
from underseal_core.schema import from_json, to_json
from underseal_core.verify import log, node, witnesses


def verdict(given, passed=lambda *_: None):
    """Returns the check that fails and why, or None and what the input yields."""
    try:
        with tempfile.TemporaryDirectory() as state:
            return None, _node(given, Path(state), passed) if "service" in given else _part(given)
    except VerificationError as error:
        return error.check, str(error)
    except ConfigError as error:
        return "config", str(error)


def _node(given, state, passed):
    try:
        service = msgspec.convert(given["service"], Service)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error)) from None
    witnesses.policy_of(service.log)
    now, trust = given["now"], trust_of(given.get("trust", {}))
    tiles = msgspec.convert(given.get("tiles", {}), dict[str, bytes])
    then = replace(service.log, policy=given.get("seen_policy") or service.log.policy)
    for seen in msgspec.convert(given["seen"], list[LogEvidence]):
        History(then, state).observe(log.verify(seen, then, now), tiles)
    with checking("hardware"):
        if "parcel" in given:
            evidence, _ = parcel.unpack(b64decode(given["parcel"]), {})
        else:
            evidence = from_json(to_json(given["evidence"]), Evidence, "the evidence")
    nonce = bytes.fromhex(given["nonce"])
    appraisal = node.appraise(evidence, nonce, service, now, passed, trust)
    newest = History(service.log, state).observe(appraisal.head, tiles)
    passed("consistency", "")
    found = node.admit(given["node"], appraisal, newest, service, now, passed)
    tokens = found.head.manifest.tokens
    return {
        "hardware_id": found.hardware_id,
        "release": found.release.name,
        "models": list(found.models),
        "key_id": appraisal.key.key_id,
        "expires": found.expires,
        "trusted": [each.party for each in found.trusted],
        "token_keys": len(tokens.keys) if tokens else 0,
    }


def _part(given):
    if "token" in given:
        token, nonce = msgspec.convert(given["token"], GpuToken), bytes.fromhex(given["nonce"])
        with checking("gpu"):
            return {"expires": nvidia.verify(token, nonce, None, given["now"]).expires}
    stapled, policy = (
        msgspec.convert(given["quote"], Quote),
        msgspec.convert(given["policy"], Policy),
    )
    with checking("hardware"):
        machine = quote.verify(stapled, policy, None, given["now"])
    return {"hardware_id": machine.hardware_id, "expires": machine.expires}
