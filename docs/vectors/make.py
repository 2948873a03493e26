"""Writes the test vectors beside this file. docs/protocol.md says how to read them."""

import json
import runpy
import shutil
import time
import tomllib
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from underseal_core import bhttp, cover
from underseal_core.cover import padding
from underseal_core.cover.coding import (
    ABORT,
    CLOSING,
    COPY,
    DATA,
    END,
    ENVELOPE,
    HEAD,
    TEXT,
    encode_head,
    record,
)
from underseal_core.minimal.export import request_table
from underseal_core.ohttp import exchange, hpke, keyconfig
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.constants import AUTHORITY, MAX_EVIDENCE, MAX_SEALED_REQUEST
from underseal_core.protocol.evidence import LogEvidence, NonceProof, Statement, statement_binding
from underseal_core.protocol.manifest import read, roster_path
from underseal_core.schema import digest, from_json, to_json
from underseal_core.tlog import merkle, note, proof, tiles
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import Sandbox

CHUNK = 1024  # A reader must take chunks of any size.
JSON, EVENTS = "application/json", "text/event-stream"
NONCES = [sha256(b"nonce %d" % number).digest() for number in range(7)]


def challenge_vector():
    sealed, _ = challenge.seal(NONCES[0], MAX_EVIDENCE)
    opened = exchange.ServerRequest({challenge.KEY_ID: challenge.KEY}, chunked=False, limit=1024)
    return {
        "private_key": sha256(b"underseal challenge key v1").hexdigest(),
        "key_config": challenge.KEY.config.encode().hex(),
        "nonce": NONCES[0].hex(),
        "request": (opened.feed(sealed) + opened.finish()).hex(),
        "sealed_request": sealed.hex(),
    }


def binding_vector():
    key = keyconfig.GatewayKey.from_private_bytes(1, hpke.X25519, bytes(range(32)))
    keys = keyconfig.encode_list([key.config])
    statement = to_json(
        Statement(2, keys, 1800000000, (), ("model",), {}, None, bytes(range(16)), 5)
    )
    trees = []
    for size in (1, 2, 3, 7):
        root, paths = merkle.inclusion_proofs([merkle.leaf_hash(n) for n in NONCES[:size]])
        trees.append(
            {
                "nonces": [nonce.hex() for nonce in NONCES[:size]],
                "root": root.hex(),
                "proofs": [NonceProof(index, size, path) for index, path in enumerate(paths)],
            }
        )
    # The second means the same as the first, but bytes are hashed as they come.
    statements = [
        {"statement": data.hex(), "binding": statement_binding(data).hex()}
        for data in (statement, statement + b"\n")
    ]
    return {"statements": statements, "trees": trees}


def size_vector():
    classes = [padding.FLOOR]
    while (following := padding.size_class(classes[-1] + 1)) < MAX_SEALED_REQUEST:
        classes.append(following)
    sizes = (0, 2047, 2048, 2049, 2288, 2289, 16384, 1_000_000)
    return {
        "classes": classes,
        "examples": [{"size": size, "class": padding.size_class(size)} for size in sizes],
    }


def shaped(mode, content_type, pieces):
    """What a gateway sends for a model that writes one piece in each tick."""
    shaper, response = cover.Shaper(mode), b""
    shaper.head(200, content_type)
    for piece in pieces[:-1]:
        shaper.data(piece)
        response += shaper.tick()
    shaper.data(pieces[-1])
    shaper.end()
    while not shaper.finished:
        response += shaper.tick()
    return response


def cover_vector():
    def response(*pieces):
        start = bhttp.encode_head(bhttp.ResponseHead(200, [("content-encoding", cover.CODING)]))
        return start + b"".join(map(bhttp.encode_content, pieces)) + bhttp.encode_end()

    def case(name, message, status=None, content_type=None, data=b"", **more):
        head = cover.Head(status, content_type, **more)
        answer = status and {**head._asdict(), "data": data.hex()}
        return {"name": name, "response": message.hex(), "answer": answer}

    form = b'data: {"type":"response.output_text.%b","item_id":"a","sequence_number":%d,%b}\n\n'
    events = [
        form % (b"delta", 9, b'"delta":"Hel"'),
        form % (b"delta", 10, b'"delta":"lo"'),
        form % (b"done", 11, b'"text":"Hello"'),
        b"data: [DONE]\n\n",
    ]
    stream = shaped(cover.Mode.STREAM, EVENTS, events)
    head, data, end = encode_head(cover.Head(200, JSON)), record(DATA, b"["), record(END, b"]")
    filled = bytes(3).join([b"", head, data, end, b""])
    refused = response(encode_head(cover.Head(503, JSON, None, "model_down")), record(END, b"{}"))
    limited = response(encode_head(cover.Head(429, JSON, 30)), record(END, b"{}"))
    envelope, copy = record(ENVELOPE, b"\0\0\0\0<\1:\0>"), record(COPY, b"\0\0\0\1\0\0\0\2")
    # A stamp of three digits, a short text, a new middle, a long text, and a copy.
    coded = envelope + b"\x43\x12\x30\x82ab" + record(ENVELOPE, b"\0\1\0\2=")
    coded += record(TEXT, b"c") + record(CLOSING) + copy
    return [
        case("each coded record", response(head, coded, end), 200, JSON, b"<123:ab><=c>bc]"),
        case("a copy of text that has not come", response(head, envelope, b"\x82ab", copy, end)),
        case("too many copies", response(head, envelope, b"\x83abc", copy * 13, end)),
        case("an envelope too long", response(head, record(ENVELOPE, bytes(517)), end)),
        case("too much of an envelope kept", response(head, record(ENVELOPE, b"\0\1\0\0"), end)),
        case("a second CLOSING", response(head, record(CLOSING) * 2, end)),
        case("a gateway's stream", stream, 200, EVENTS, b"".join(events)),
        case("filler around each record", response(filled), 200, JSON, b"[]"),
        case("records across pieces", response(*(b"%c" % b for b in filled)), 200, JSON, b"[]"),
        case("an error's real status", refused, 503, JSON, b"{}", code="model_down"),
        case("a model's Retry-After", limited, 429, JSON, b"{}", retry_after=30),
        case("a code longer than its HEAD", response(record(HEAD, b"\1\xf7\0\0\2x"), end)),
        case("no END", response(head, data, bytes(8))),
        case("a cut record", response(head, end[:-1])),
        case("ABORT", response(head, data, record(ABORT, b"]"))),
        case("ABORT alone", response(record(ABORT))),
        case("no HEAD", response(data, end)),
        case("a second HEAD", response(head, head, end)),
        case("a HEAD with no status", response(record(HEAD, b"\1"), end)),
        case("a record after END", response(head, end, data)),
        case("an unknown type", response(head, record(9), end)),
    ]


def exchange_vector():
    seed = bytes(range(32))
    key = keyconfig.GatewayKey.from_private_bytes(1, hpke.XWING, seed)
    prompt = b'{"messages":[{"content":"Hello","role":"user"}],"model":"model","stream":false}'
    fields = [("content-type", JSON), cover.request_field(cover.Mode.HOLD)]
    head = bhttp.RequestHead("POST", "https", AUTHORITY, "/v1/chat/completions", fields)
    request = bhttp.encode(head, prompt)
    sealed = exchange.ClientRequest(key.config, chunked=True).seal(padding.pad(request), final=True)

    opened = exchange.ServerRequest({1: key}, chunked=True, limit=MAX_SEALED_REQUEST)
    opened.feed(sealed)
    opened.finish()
    context = hpke.suite(hpke.XWING, *key.config.suites[0]).hpke.create_recipient_context(
        opened.enc, key.private_key, b"message/bhttp chunked request\0" + sealed[:7]
    )
    data = b'{"choices":[{"message":{"role":"assistant","content":"Hello to you"}}]}'
    response, sealer = shaped(cover.Mode.HOLD, JSON, [data]), opened.response()
    sealed_response = sealer.seal_frames(response, CHUNK) + sealer.seal(b"", final=True)
    return {
        "private_key": seed.hex(),
        "key_config": key.config.encode().hex(),
        "request": request.hex(),
        "padded_size": padding.size_class(len(request)),
        "sealed_request": sealed.hex(),
        "secret": context.export(b"message/bhttp chunked response", 16).hex(),
        "response": response.hex(),
        "chunk_size": CHUNK,
        "sealed_response": sealed_response.hex(),
        "answer": {**cover.Head(200, JSON)._asdict(), "data": data.hex()},
    }


def put(path, value):
    return {"path": path.split(), "set": value}


def flip(path, offset):
    return {"path": path.split(), "flip": offset}


def case(name, check, *edits):
    return {"name": name, "check": check, "edits": edits}


def with_release(**changes):
    return lambda manifest: replace(manifest, releases=(replace(manifest.releases[0], **changes),))


def branch(sandbox, *changes):
    """The heads of a copy of the sandbox's log, after each of the changes."""
    folder = sandbox.plan.path("branch")
    shutil.copytree(sandbox.plan.path("publisher"), folder)
    publisher, heads = Publisher(folder).claim(), []
    for change in changes:
        publisher.update(change)
        heads.append(head_of(publisher.log_directory))
    shutil.rmtree(folder)
    return heads


def head_of(folder, index=-1):
    """For a log of one tile."""
    checkpoint = note.parse((folder / "checkpoint").read_bytes())
    size = int(checkpoint.text.split(b"\n")[1])
    (tile,) = tiles.edge(size)
    hashes = (folder / tile.path).read_bytes()
    entry = tiles.entries((folder / tiles.last_bundle(size).path).read_bytes())[index]
    path = merkle.inclusion_proofs(tiles.hashes(hashes))[1][index]
    included = proof.Proof(index % size, path, checkpoint)
    roster = (folder / roster_path(read(entry).roster)).read_bytes()
    return LogEvidence(entry, included.encode(), {tile.path: hashes}, roster)


def tdx_cases(sandbox, evidence, now):
    def signed_by(*lines):
        parsed = proof.parse(evidence.log.proof)
        kept = tuple(parsed.note.signatures[line] for line in lines)
        fewer = parsed._replace(note=parsed.note._replace(signatures=kept))
        return put("evidence log proof", fewer.encode())

    revoked, longer = branch(
        sandbox,
        lambda manifest: replace(manifest, releases=()),
        lambda manifest: replace(manifest, nodes=()),
    )
    (no_nodes,) = branch(sandbox, lambda manifest: replace(manifest, nodes=()))
    (node,) = sandbox.publisher.manifest().nodes
    (other_model,) = branch(sandbox, lambda m: replace(m, nodes=(replace(node, models=("m",)),)))
    (renamed,) = branch(sandbox, with_release(name="renamed"))
    (expired,) = branch(sandbox, with_release(expires=now))
    (no_models,) = branch(sandbox, with_release(models=()))
    image = sandbox.publisher.manifest().releases[0].images[0]
    (dev,) = branch(sandbox, with_release(images=(image, replace(image, vm_type="dev"))))
    earlier = head_of(sandbox.publisher.log_directory, 0)
    expires = from_json(evidence.statement, Statement, "the statement").expires
    log, seen, tile = "evidence log", "seen", next(iter(evidence.log.tiles))
    return [
        case("a changed quote", "hardware", flip("evidence quote raw", 568)),
        case("the vendors' real roots", "hardware", put("service simulated", None)),
        case("simulated, far away", "hardware", put("service relay", "https://relay.example")),
        case("a stricter policy", "hardware", put("service hardware tdx_statuses", [])),
        case("an unknown version", "hardware", put("evidence version", 1)),
        case("an unknown key", "hardware", put("evidence more", 1)),
        case("another client's nonce", "freshness", put("nonce", NONCES[0].hex())),
        case("another index", "freshness", put("evidence nonce index", 0)),
        case("the keys' last second", None, put("now", expires - 1)),
        case("expired keys", "freshness", put("now", expires)),
        case("a changed statement", "key", flip("evidence statement", 40)),
        case("another app id", "release", put("evidence boot", bytes(20))),
        case("a revocation seen elsewhere", "release", put(seen, [revoked])),
        case(
            "no trust in the operator", "release", put("service simulated untrusted", ["operator"])
        ),
        case("an expired release", "release", put(log, expired)),
        case("a dev image that matches too", "release", put(log, dev)),
        case("another node's name", "node", put("node", "node-2")),
        case("an empty roster", "node", put(log, no_nodes)),
        case("no roster", "node", put("evidence log roster", None)),
        case(
            "a roster that was kept",
            None,
            put("evidence log roster", None),
            put(seen, [evidence.log]),
        ),
        case(
            "an earlier roster",
            "node",
            put(log, replace(no_nodes, roster=None)),
            put(seen, [evidence.log]),
        ),
        case("a changed roster", "log", flip("evidence log roster", 40)),
        case("a changed manifest", "log", flip("evidence log manifest", 40)),
        case("an entry that is not the last", "log", put(log, earlier)),
        case("no signature by the log", "log", signed_by(1, 2, 3)),
        case("two witnesses of three", None, signed_by(0, 1, 3)),
        case("one witness of three", "log", signed_by(0, 2)),
        case("one witness twice", "log", signed_by(0, 2, 2)),
        case("stale cosignatures", "log", put("service log max_age", 30)),
        case("a changed tile", "log", flip(f"evidence log tiles {tile}", 0)),
        case("no tiles", "log", put("evidence log tiles", {})),
        case("a later head seen elsewhere", None, put(seen, [renamed])),
        case("a fork of equal size", "consistency", put(seen, [no_nodes]), put(log, renamed)),
        case("a longer fork", "consistency", put(seen, [longer]), put(log, renamed)),
        case("no GPU evidence", "gpu", put("evidence gpu", None)),
        case("a changed boot quote", "gpu", flip("evidence gpu boot_quote raw", 600)),
        case("a token without its key", "gpu", put("evidence gpu token chains", {})),
        case("a model that is not listed", "model", put(log, no_models)),
        case("a node that is listed for another model", "model", put(log, other_model)),
    ]


def snp_cases(sandbox, evidence, now):
    (model,) = sandbox.publisher.manifest().releases[0].models
    backend = replace(model.backend, compose_sha256=digest(b"another"))
    (swapped,) = branch(sandbox, with_release(models=(replace(model, backend=backend),)))
    image = sandbox.publisher.manifest().releases[0].images[0]
    (other,) = branch(sandbox, with_release(images=(replace(image, cmdline_extra="quiet"),)))
    (node,) = sandbox.publisher.manifest().nodes
    (unlisted,) = branch(sandbox, lambda m: replace(m, nodes=(replace(node, backends=()),)))
    stapled = f"evidence backends {model.name}"
    return [
        case("a changed report", "hardware", flip("evidence quote raw", 80)),
        case("no revocation list", "hardware", put("evidence quote crl", None)),
        case("no floor", "hardware", put("service hardware snp_floor", {})),
        case("another command line", "release", put("evidence log", other)),
        case("no backend evidence", "backend", put("evidence backends", {})),
        case("a changed boot quote", "backend", flip(f"{stapled} boot_quote raw", 80)),
        case("a backend with other software", "backend", put("evidence log", swapped)),
        case("a backend that is not on the roster", "backend", put("evidence log", unlisted)),
        case("no token for the backend", "gpu", put(f"{stapled} token", None)),
    ]


def dstack_cases(sandbox, evidence, now):
    def boot(events):
        return put("evidence boot", json.dumps(events).encode())

    events = json.loads(evidence.boot)
    (image,) = sandbox.publisher.manifest().releases[0].images
    (old,) = branch(sandbox, with_release(images=(replace(image, version="0.6.3"),)))
    (other,) = branch(sandbox, with_release(images=(replace(image, rtmr1="0" * 96),)))
    (no_gpu,) = branch(sandbox, with_release(gpu=False))
    return [
        case("no trust in the operator", None, put("service simulated untrusted", ["operator"])),
        case("no events", "release", boot([])),
        case("an event left out", "release", boot(events[:-1])),
        case("events in another order", "release", boot(events[::-1])),
        case("an image before 0.6.4", "release", put("evidence log", old)),
        case("another kernel", "release", put("evidence log", other)),
        case("a GPU's event in a release without one", "release", put("evidence log", no_gpu)),
    ]


def twins_vector():
    def seen(run, age, sent, received, *, names=1, wall=0):
        """`wall` is how far the wall clock has moved against the monotonic one."""
        times = {"sent": [sent, sent + wall], "received": [received, received + wall]}
        return {"run": run, "age": age, **times, "names": names}

    def case(name, runs, *sightings):
        return {"name": name, "runs": runs, "sightings": sightings}

    a = seen("a", 900, 0, 1)
    young = seen("a", 0, 0, 1), seen("b", 0, 2, 3), seen("a", 0, 4, 5)
    two = seen("a", 900, 0, 1, names=2), seen("b", 900, 2, 3, names=2)
    return [
        case("one run", None, a, seen("a", 960, 60, 61)),
        case("a restart", None, a, seen("b", 58, 60, 61)),
        case("a run that is older than the last challenge", 2, a, seen("b", 70, 60, 61)),
        case("an age within the slack", None, a, seen("b", 63, 60, 61)),
        case("a run that comes back, whatever its age", 2, *young),
        case(
            "the first answer held back over a restart",
            None,
            seen("a", 900, 0, 50),
            seen("b", 50, 51, 52),
        ),
        case("the second challenge held back", None, a, seen("b", 50, 2, 60)),
        case("answers that cross", None, a, seen("a", 903, 2, 20), seen("b", 5, 10, 11)),
        case("a restart during sleep", None, a, seen("b", 3000, 2, 3, wall=3600)),
        case(
            "a restart during sleep, and the clock set back",
            None,
            a,
            seen("b", 3000, 2, 3, wall=-60),
        ),
        case("a run that comes back after sleep", 2, a, young[1], seen("a", 0, 4, 5, wall=3600)),
        case("two runs with two names", None, *two, seen("a", 904, 4, 5, names=2)),
        case("a second name that is then removed", None, two[0], seen("b", 900, 2, 3)),
        case("three runs with two names", 3, *two, seen("c", 900, 4, 5, names=2)),
        case("two names, and one restarts", None, *two, seen("c", 50, 60, 61, names=2)),
    ]


def evidence_vector(cases, **options):
    with Sandbox(**options) as sandbox:
        root, paths = merkle.inclusion_proofs([merkle.leaf_hash(n) for n in NONCES[:3]])
        evidence = sandbox.call(sandbox.parties["node-1"].attest(root))(NonceProof(1, 3, paths[1]))
        statement = from_json(evidence.statement, Statement, "the statement")
        key = keyconfig.decode_list(statement.keys)[-1]
        manifest, now = sandbox.publisher.manifest(), int(time.time()) + 60
        return {
            "input": {
                "service": tomllib.loads(sandbox.service.read_text()),
                "node": "node-1",
                "nonce": NONCES[1].hex(),
                "now": now,
                "seen": [],
                "evidence": evidence,
            },
            "parcel": parcel.pack(evidence).hex(),
            "brief_parcel": parcel.pack(evidence, brief=True).hex(),
            "expected": {
                "hardware_id": manifest.nodes[0].hardware_id,
                "release": manifest.releases[0].name,
                "models": statement.models,
                "key_id": key.key_id,
                "expires": statement.expires,
            },
            "cases": cases(sandbox, evidence, now),
        }


def choice_vector():
    play = runpy.run_path(str(Path(__file__).parents[2] / "tests/support/choosing.py"))["play"]

    def prompt(number, at, *words):
        steps = [word.partition(":") for word in ("begin", *words)]
        return [
            {"at": at, "do": do, "prompt": number, **({"why": why} if why else {})}
            for do, _, why in steps
        ]

    def case(name, machines, steps, min_nodes=1):
        script = {"name": name, "machines": machines, "min_nodes": min_nodes, "steps": steps}
        return script | {"steps": play(script)}

    first, again = "draw:first", ("fail", "draw:failed")
    whole, lost = "end:answered", "end:lost"
    drain = [first, *again * 10, lost]
    return [
        case("one machine is free", 1, prompt(0, 0, first, *again, lost)),
        case("a purse pays for a retry", 12, prompt(0, 0, first, *again, whole)),
        case("every machine fails", 3, prompt(0, 0, first, *again * 3, lost)),
        case("the relay fails as a whole", 12, prompt(0, 0, first, "end:excused")),
        *(
            case(
                f"a prompt that is sent again, and {ending[4:]}, has one purse",
                12,
                [
                    *prompt(0, 0, first, *["draw:failed"] * 5, lost),
                    *prompt(1, 0, first, "end:excused"),
                    *prompt(1, 0, "end:excused"),
                    *prompt(1, 0, ending),
                ],
            )
            for ending in (whole, lost)
        ),
        case(
            "what another prompt took of a purse stays spent",
            12,
            [
                *prompt(0, 0, first),
                *prompt(1, 0, first, *["draw:failed"] * 4),
                *prompt(0, 0, "end:excused")[1:],
                *prompt(0, 0, whole),
                *prompt(1, 0, whole)[1:],
            ],
        ),
        case(
            "a machine comes back",
            3,
            [
                *prompt(0, 0, first, *again, whole),
                *prompt(1, 9, first, whole),
                *prompt(2, 10, first, whole),
            ],
        ),
        case(
            "the pause doubles, and a clock set back restarts it",
            12,
            [
                *prompt(0, 1000, *drain),
                *prompt(1, 1009, first, lost),
                *prompt(2, 1010, first, *again * 8, lost),
                *prompt(3, 0, first, lost),
                *prompt(4, 20, first, whole),
            ],
        ),
        case("busy keeps half", 3000, prompt(0, 0, first, *["draw:busy"] * 11, whole)),
        case(
            "busy leaves the pool enough for many prompts to fail",
            3,
            [
                *(step for n in range(10) for step in prompt(n, 0, first)),
                *(step for n in range(10) for step in prompt(n, 0, "draw:busy")[1:]),
            ],
        ),
        case("a refusal keeps a third", 3000, prompt(0, 0, first, *["draw:declined"] * 14, whole)),
        case(
            "a rolling restart with min_nodes 2",
            3,
            [step for n in range(3) for step in prompt(n, 2 * n, first, *again, whole)],
            min_nodes=2,
        ),
        case("no draw among fewer than min_nodes", 3, prompt(0, 0, first, *again * 2, lost), 2),
        case(
            "purses are pooled",
            3,
            [*prompt(0, 0, first), *prompt(1, 0, first, *again, whole), *prompt(0, 0, whole)[1:]],
        ),
    ]


def beside(name):
    return runpy.run_path(str(Path(__file__).with_name(name)))


def vectors():
    return {
        "challenge": challenge_vector(),
        "binding": binding_vector(),
        "size-classes": size_vector(),
        "cover": cover_vector(),
        "choice": choice_vector(),
        "exchange": exchange_vector(),
        "request-table": {"legend": beside("legend.py")["LEGEND"], **request_table()},
        "requests": beside("make_requests.py")["vector"](),
        "evidence-tdx": evidence_vector(tdx_cases),
        "twins": twins_vector(),
        "evidence-dstack": evidence_vector(dstack_cases, workload="dstack"),
        "evidence-snp": evidence_vector(snp_cases, platform="snp", remote_backend=True),
    }


if __name__ == "__main__":
    for name, vector in vectors().items():
        text = json.dumps(json.loads(to_json(vector)), indent=1)
        Path(__file__).with_name(f"{name}.json").write_text(text + "\n")
