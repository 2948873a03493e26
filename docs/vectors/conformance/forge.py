"""Makes a node's whole input, signed by simulated vendors and a log that sign whatever is asked.

Each step passes its value through `change(name, value)`. A case names the steps that it changes,
with a new value or a function of the old one, and all that follows is signed anew.
"""

import json
from functools import cache
from hashlib import sha256

import jwt
import msgspec
from steady import factory, kept_cosignature, sign

from support import tlog
from underseal_core.attestation.machine import SnpMeasurements
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.protocol.evidence import statement_binding
from underseal_core.protocol.manifest import Backend, Model, Node, Release
from underseal_core.schema import digest, to_json
from underseal_core.tlog import merkle, tiles
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import KeyType, Signer
from underseal_core.tlog.note import Note
from underseal_core.tlog.proof import Proof
from underseal_sandbox.hardware import Vm, amd, authority, dstack

NOW, COMPOSE, NONCE, GPU_NONCE = tlog.NOW, b"services: {}\n", bytes(32), bytes(range(1, 33))
WITNESSES = {**tlog.WITNESSES, "d": Signer("d.test", KeyType.ED25519_COSIGNATURE, bytes(32))}
POLICY = [
    f"log {tlog.LOG.verifier.vkey}",
    *(f"witness {name} {WITNESSES[name].verifier.vkey}" for name in "abd"),
    "group most 2 a b d",
    "quorum most",
]
KEYS = [
    keyconfig.GatewayKey.from_private_bytes(number, kem, bytes([number]) * 32).config
    for number, kem in ((1, hpke.X25519), (2, hpke.XWING))
]
GONE = object()  # In `put`, removes the key.


def plain(value):
    return json.loads(to_json(value))


def put(path, value):
    """Returns a change that sets the value at a path of keys and indexes."""

    def change(whole):
        *above, last = [int(key) if key.isdigit() else key for key in path.split()]
        holder = whole = plain(whole)
        for key in above:
            holder = holder[key]
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value(holder[last]) if callable(value) else value
        return whole

    return change


def at(offset, data):
    return lambda whole: whole[:offset] + data + whole[offset + len(data) :]


def flip(offset):
    return lambda whole: at(offset % len(whole), bytes([whole[offset] ^ 1]))(whole)


def changer(changes, prefix=""):
    def change(name, value):
        given = changes.pop(prefix + name, value)
        return given(value) if callable(given) else given

    return change


def tdx_quote(vm, data, change):
    vendor, key = vm.factory.intel, vm.factory.intel.pck(bytes.fromhex(vm.hardware_id))
    key, options = change("pck", key), change("tdx", {})
    measured = change("measured", vm.measurements)
    raw = vendor.quote(key, measured, data, **options)
    end = 702 if raw[0] == 5 else 632  # Of the signed part. The QE's report is 138 bytes on.
    body, qe = change("body", raw[:end]), change("qe", raw[end + 138 : end + 522])
    raw = at(end + 4, sign(vendor._key("attestation"), body))(body + raw[end:])
    raw = at(end + 138, qe + sign(key.key, qe))(raw)
    collateral, signer = vendor.collateral(NOW), vendor.signer
    for part in ("tcb_info", "qe_identity"):
        text = to_json(change(part, json.loads(collateral[part]))).decode()
        by = change(f"{part}_signer", signer)
        collateral[part], collateral[f"{part}_issuer_chain"] = text, by.chain.decode()
        collateral[f"{part}_signature"] = sign(by.key, text.encode()).hex()
    text = change("collateral_text", to_json(change("collateral", collateral)).decode())
    return {"platform": "tdx", "raw": change("raw", raw), "collateral": text}


usual_vcek, usual_crl = cache(amd.SimulatedAmd.vcek), cache(amd.SimulatedAmd.crl)


def snp_quote(vm, data, change):
    vendor, chip, tcb = vm.factory.amd, bytes.fromhex(vm.hardware_id), change("tcb", amd.CURRENT)
    vcek = change("vcek", usual_vcek(vendor, chip, tcb))
    measured = SnpMeasurements(vm.measurements.launch_digest, report_id=b"launch")
    body = change("report", vendor.body(chip, tcb, measured, data))
    return {
        "platform": "snp",
        "raw": change("raw", amd.signed_report(vcek, body)),
        "vcek": change("vcek_der", vcek.der),
        "ask": change("ask", vendor.ask.der),
        "ark": change("ark", vendor.ark.der),
        "crl": change("crl", usual_crl(vendor, NOW)),
    }


def quote(vm, data, change):
    make = snp_quote if isinstance(vm.measurements, SnpMeasurements) else tdx_quote
    return make(vm, change("report_data", data), change)


@cache
def gpu_claims(version):
    made = factory()
    answer = json.loads(made.nras(made.gpu_document(GPU_NONCE), NOW, claims_version=version))
    tokens = answer[0][1], answer[1]["GPU-0"]
    unread = {"verify_signature": False, "verify_iat": False}
    return [jwt.decode(token, options=unread) | {"jti": "0"} for token in tokens]


def gpu_token(change):
    vendor = factory().nvidia
    signer = change("signer", vendor.signer(NOW // authority.DAY)[1])

    def token(claims, header):
        text = b".".join(jwt.utils.base64url_encode(to_json(each)) for each in (header, claims))
        return (text + b"." + jwt.utils.base64url_encode(sign(signer.key, text))).decode()

    (overall, claims), header = gpu_claims(change("version", "3.0")), {"alg": "ES384", "kid": "k"}
    both = change("gpus", [claims, change("claims", claims)])  # A client must read past the first.
    gpus = {f"GPU-{number}": token(each, header) for number, each in enumerate(both)}
    listed = {name: ["DIGEST", ["SHA-256", digest(each.encode())]] for name, each in gpus.items()}
    signed = token(change("overall", overall | {"submods": listed}), change("header", header))
    answer = to_json([["JWT", change("jwt", signed)], change("tokens", gpus)])
    chain = change("chain", [signer.der, vendor.intermediate.der])
    return {"response": change("answer", answer), "chains": {"k": chain}}


@cache
def memory_log(*entries):
    return tlog.MemoryLog(entries)


def stapled(entries, roster, change):
    log = memory_log(*entries)
    text = change("checkpoint", Checkpoint(tlog.ORIGIN, log.size, log.root).encode())
    note, times = Note(text, ()), change("times", {"a": NOW, "d": NOW})
    lines = [tlog.LOG.sign(note)]
    for name, time in times.items():
        cosign = kept_cosignature if name == "b" else Signer.sign
        lines.append(cosign(WITNESSES[name], note, time))
    index = change("index", log.size - 1)
    path = change("path", merkle.inclusion_proofs(log.leaves)[1][index])
    proof = Proof(index, path, Note(text, change("lines", lines))).encode()
    edge = {tile.path: log.tiles[tile.path] for tile in tiles.edge(log.size)}
    manifest = change("manifest", entries[index])
    roster = change("roster", roster)
    return {"manifest": manifest, "proof": change("proof", proof), "tiles": edge, "roster": roster}


def forge(kind, **changes):
    """`kind` is tdx, snp, turin or dstack, then perhaps +gpu or +backend."""
    change = changer(changes)
    platform, _, extra = kind.partition("+")
    made = factory("Turin") if platform == "turin" else factory()
    gpu, cpu = extra == "gpu", "tdx" if platform == "tdx" else "snp"
    if platform == "dstack":
        events = change("events", dstack.boot_events(COMPOSE, gpu=gpu))
        vm, boot = dstack.DstackVm(made, "a", events, dstack.dstack_image()), to_json(events)
    else:
        boot = change("app_id", b"")
        vm = Vm(made, cpu, "a", COMPOSE, image=change("image", made.image(cpu)), app_id=boot)
    own, backends, backend, far = None, {}, None, Vm(made, "tdx", "b", b"model")
    if gpu:
        booted = quote(vm, bytes(32) + GPU_NONCE, changer(changes, "boot_"))
        own = {"boot_quote": booted, "token": gpu_token(change)}
    if extra == "backend":
        booted = quote(far, bytes(32) + GPU_NONCE, changer(changes, "boot_"))
        backends = {"m": {"boot_quote": booted, "boot": b"", "token": gpu_token(change)}}
        backend = Backend(digest(b"model"), (far.image,))
    statement = {
        "version": 2,
        "keys": change("keys", keyconfig.encode_list(KEYS[:1])),
        "expires": NOW + 10**6,
        "retiring": [],
        "models": ["m"],
        "backends": {name: digest(each["boot_quote"]["raw"]) for name, each in backends.items()},
        "boot_quote": own and digest(own["boot_quote"]["raw"]),
        "run": bytes(16),
        "age": 0,
    }
    statement = change("statement_text", to_json(change("statement", statement)))
    sibling = change("sibling", sha256().digest())
    root = merkle.node_hash(merkle.leaf_hash(NONCE), sibling)

    models = (Model("m", "0" * 64, "vllm", backend=backend),)
    workload = "dstack" if platform == "dstack" else "secretvm"
    release = Release("r", digest(COMPOSE), (vm.image,), (), "", models, gpu, NOW + 10**6, workload)
    nodes = [change("listing", Node("n", vm.hardware_id, (), (far.hardware_id,)))]
    roster = to_json({"version": 1, "nodes": change("listings", nodes)})
    releases = change("releases", [plain(change("release", release))])
    entry = {"version": 2, "releases": releases, "roster": digest(roster), "tokens": None}
    entry = to_json(change("entry", entry))
    entries = change("entries", [entry] * 3)
    history = change("seen", [entry]) if "seen" in changes else []
    seen = [stapled(each, roster, changer(changes, "seen_")) for each in history]
    service = {
        "version": 1,
        "relay": "http://127.0.0.1:1",
        "nodes": ["n"],
        "log": {"policy": "\n".join(change("policy", POLICY)), "max_age": 86400},
        "hardware": made.policy,
        "simulated": msgspec.to_builtins(made.roots) | {"untrusted": change("untrusted", [])},
    }
    evidence = {
        "version": 2,
        "statement": statement,
        "quote": quote(vm, statement_binding(statement) + root, change),
        "boot": change("boot", boot),
        "log": stapled(entries, roster, change),
        "gpu": own,
        "backends": backends,
        "nonce": {"index": 0, "size": 2, "path": [sibling]},
    }
    full = {k: v for k, v in memory_log(*entries).tiles.items() if ".p/" not in k}
    given = {
        "service": change("service", service),
        "trust": change("trust", {}),
        "node": "n",
        "nonce": NONCE.hex(),
        "now": NOW,
        "seen": seen,
        "seen_policy": change("seen_policy", None),
        "tiles": change("tiles", full),
        "evidence": change("evidence", evidence),
    }
    if "parcel" in changes:
        given["parcel"] = change("parcel", plain(evidence))
    assert not changes, f"no step is called {list(changes)}"
    return plain(given)
