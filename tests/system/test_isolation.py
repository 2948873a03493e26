"""Who asked stays with the relay, and what was asked with the model, as seen from outside.

Client, relay and node are three hosts. One run sends marked prompts, good and bad; the tests then
search its packets, output, metrics and files. Each also finds a mark where it should be, so that
no search passes by being blind.
"""

import base64
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.deployment import Deployment
from support.service import wait_until
from support.simulated import known_key
from system.isolation import capture, network
from system.isolation.network import CLIENT, NODE, RELAY_INSIDE, RELAY_OUTSIDE
from underseal_core.errors import FormatError
from underseal_core.ohttp import exchange, media
from underseal_core.protocol import challenge

pytestmark = pytest.mark.timeout(600)

SECRET, OPEN = (f"{name}{secrets.token_hex(12)}".encode() for name in ("secret", "open"))
ADDRESS = CLIENT.encode(), ip_address(CLIENT).packed
TRACED = ("client", "relay", "node-1", "model")
CORES = ["prlimit", "--core=unlimited"]

_WRITES = re.compile(
    r"^\d+ +(?:open\w*\(.*O_(?:WRONLY|RDWR|CREAT|TMPFILE)"
    r"|(?:creat|mk\w+|rename\w*|(?:sym)?link\w*|truncate|\w*setxattr|memfd_create)\().*",
    re.MULTILINE,
)
_ROUTES = ("ip", "-json", "route", "show", "table", "all")
_GET = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


def holds(data, *marks):
    """Whether a mark is there as it is, in hex, or in base64 at any alignment."""
    return any(
        spelling in data
        for mark in marks
        for spelling in (
            mark,
            mark.hex().encode(),
            *(base64.b64encode(mark[skip:])[:-4] for skip in range(3)),
        )
    )


def dumps_core(process):
    process.send_signal(signal.SIGSEGV)
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT).si_code == os.CLD_DUMPED


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("hosts"), tmp_path_factory.mktemp("seen")

    def prefix(name):
        words = [*network.on(name if name in network.HOSTS else "node"), *CORES]
        if name in TRACED:
            words += ["strace", "-D", "-f", "--seccomp-bpf", "-e", "trace=%file,memfd_create"]
            words += ["-o", seen / f"{name}.trace"]
        if name in ("client", "relay"):
            words += ["env", f"SSLKEYLOGFILE={seen / name}.keys"]
        return words

    with ExitStack() as stack:
        stack.enter_context(network.hosts())
        for host in ("relay", "node"):
            stack.enter_context(capture.capturing(host, seen / f"{host}.pcap"))
        service = Deployment(
            folder,
            "system.isolation.careless_model",
            relay_host=RELAY_OUTSIDE,
            node_host=NODE,
            prefix=prefix,
            environment={"KNOWN_KEYS": "1"},
        )
        stack.enter_context(service)
        user = [sys.executable, "-m", "system.isolation.user", service.service, service.relay_url]
        marks = {"SECRET_MARK": SECRET.decode(), "OPEN_MARK": OPEN.decode()}
        printed = subprocess.check_output(
            [*prefix("client"), *user], cwd=folder, env=service.environment | marks
        )
        url = service.plan.url("metrics") + "/metrics"
        metrics = subprocess.check_output([*network.on("relay"), sys.executable, "-c", _GET, url])
        routes = {
            host: subprocess.check_output([*network.on(host), *_ROUTES]) for host in network.HOSTS
        }
        dumped = {name: dumps_core(service.running[name]) for name in ("relay", "node-1")}
        for name in dumped:
            trace = seen / f"{name}.trace"
            wait_until(lambda trace=trace: "killed by SIGSEGV" in trace.read_text())

    packets = {host: (seen / f"{host}.pcap").read_bytes() for host in ("relay", "node")}
    flows = {host: capture.flows(pcap) for host, pcap in packets.items()}
    keys = (seen / "client.keys").read_text() + (seen / "relay.keys").read_text()
    return SimpleNamespace(
        service=service,
        seen=seen,
        ended=json.loads(printed),
        metrics=metrics,
        routes=routes,
        dumped=dumped,
        packets=packets,
        flows=flows,
        read={host: capture.beneath_tls(each, keys) for host, each in flows.items()},
    )


def read_by_gateway(run):
    port = run.service.plan.ports["node-1"]
    arrived = [
        flow for flow in run.flows["node"] if (flow.target, flow.target_port) == (NODE, port)
    ]
    return [request for flow in arrived for request in capture.requests(run.read["node"][flow])]


def unsealed(head, body):
    """As much of a request as opens."""
    key_id, kem_id = body[0], int.from_bytes(body[1:3])
    key = challenge.KEY if key_id == challenge.KEY_ID else known_key(key_id, kem_id)
    chunked = dict(head.headers)[b"content-type"].decode() == media.CHUNKED_REQUEST
    request, plaintext = exchange.ServerRequest({key_id: key}, chunked=chunked, limit=1 << 20), b""
    with suppress(FormatError):
        plaintext += request.feed(body)
        plaintext += request.finish()
    return plaintext


def written(run, name):
    """The first path of each call by which a party made or changed a file."""
    calls = _WRITES.findall((run.seen / f"{name}.trace").read_text())
    return {run.service.folder / re.search(r'"([^"]*)"', call)[1] for call in calls}


def test_each_prompt_met_the_fate_that_it_was_made_for(run):
    failures = ["not-http", "bad-header", "redirect", "not-json"]
    refused = "bad json, bad utf-8, deep json, not binary http, cut binary http, "
    refused += (
        "bad padding, bad inner field, flipped bit, cut seal, challenge key, outer not http, "
    )
    refused += "outer bad field, outer bad length, outer bad chunk, outer long field"
    assert run.ended == {
        "sdk whole": [200, True],
        "sdk stream": [200, True],
        **dict.fromkeys(["standard hello", "standard stream", "type with address"], 200),
        **dict.fromkeys(refused.split(", "), 400),
        **dict.fromkeys(["unknown model", "unknown route", "outer path", "outer query"], 404),
        "unknown field": 200,  # It is dropped.
        "outer type": 415,
        "sdk error": [500, True],  # The model's own words go back to the user, sealed.
        "standard error": 500,
        **{f"sdk {word}": [502, False] for word in failures},
        "sdk no model": [503, False],
        **{f"standard {word}": 502 for word in failures},
        "standard bad-event": "cut",
        "sdk bad-event": "Truncated",
        "sdk crash": "Truncated",
    }


def test_no_host_has_a_route_beyond_its_neighbours(run):
    for routes in map(json.loads, run.routes.values()):
        assert routes
        assert not [route for route in routes if route["dst"] == "default" or "gateway" in route]


def test_no_packet_on_the_node_holds_the_clients_address(run):
    assert {flow.source for flow in run.flows["node"]} == {RELAY_INSIDE, NODE, "127.0.0.1"}
    assert not holds(run.packets["node"], *ADDRESS)
    assert not any(holds(stream, *ADDRESS) for stream in run.flows["node"].values())
    assert holds(run.packets["relay"], ADDRESS[1])


def test_beneath_tls_the_gateway_gets_fixed_fields_only(run):
    assert not any(holds(stream, *ADDRESS, OPEN) for stream in run.read["node"].values())
    fields = {field for head, _ in read_by_gateway(run) for field in head.headers}
    assert {field for field in fields if field[0] != b"content-length"} == {
        (b"host", run.service.address("node-1").encode()),
        (b"accept", media.KEYS.encode()),
        (b"content-type", media.REQUEST.encode()),
        (b"content-type", media.CHUNKED_REQUEST.encode()),
        (b"incremental", b"?1"),
    }
    from_client = b"".join(
        text for flow, text in run.read["relay"].items() if flow.source == CLIENT
    )
    assert holds(from_client, ADDRESS[0])
    assert holds(from_client, OPEN)


def test_beneath_the_seal_the_gateway_gets_the_prompt_but_no_address(run):
    opened = [unsealed(head, body) for head, body in read_by_gateway(run) if body]
    assert not any(holds(plaintext, *ADDRESS) for plaintext in opened)
    by_the_sdk = [plaintext for plaintext in opened if b"underseal-cover" in plaintext]
    assert len(by_the_sdk) == sum(name.startswith("sdk") for name in run.ended)
    assert all(holds(plaintext, SECRET) for plaintext in by_the_sdk)


def test_the_mark_travels_in_the_clear_only_between_gateway_and_model(run):
    model = ("127.0.0.1", run.service.plan.ports["model"])
    marked = {flow for flow, stream in run.flows["node"].items() if holds(stream, SECRET)}
    assert marked
    assert all(model in (flow[:2], flow[2:]) for flow in marked)
    assert not holds(run.packets["relay"], SECRET)
    assert not any(holds(stream, SECRET) for stream in run.flows["relay"].values())


def test_beneath_tls_the_relay_reads_no_mark_and_echoes_nothing(run):
    handshakes = {flow for flow, stream in run.flows["relay"].items() if stream[:2] == b"\x16\x03"}
    assert run.read["relay"].keys() == handshakes
    assert {flow.source for flow in handshakes} == {CLIENT, RELAY_OUTSIDE, RELAY_INSIDE, NODE}
    for flow, text in run.read["relay"].items():
        assert not holds(text, SECRET)
        assert flow.source == CLIENT or not holds(text, OPEN, *ADDRESS)


def test_relay_and_gateway_print_nothing_after_their_first_line(run):
    service = run.service
    greeting = f"relay at {service.relay_url}, metrics at {service.plan.url('metrics')}\n"
    assert service.output("relay").decode() == greeting
    assert service.output("node-1") == b"serving\n"
    assert holds(service.output("model"), SECRET)


def test_metrics_count_the_requests_and_say_nothing_of_them(run):
    assert not holds(run.metrics, SECRET, OPEN, *ADDRESS)
    samples = [line for line in run.metrics.decode().splitlines() if line and line[0] != "#"]
    label = r'outcome="[a-z_]+"|node="node-1"|file="tls\.certificate"'
    fixed = re.compile(rf"[a-z_]+(\{{(({label}),?)+\}})? \d+(\.0)?")
    assert [line for line in samples if not fixed.fullmatch(line)] == []
    for outcome in ("relayed", "gateway_refused", "cut", "bad_request", "unknown_node"):
        assert re.search(rf'outcome="{outcome}"}} [1-9]', run.metrics.decode())


def test_relay_and_gateway_write_no_file(run):
    assert written(run, "node-1") == set()
    assert written(run, "relay") == {run.seen / "relay.keys"}  # Which this test asked for.
    assert written(run, "model") == {run.service.folder / "prompts.txt"}


def test_no_file_but_the_models_holds_a_mark_or_the_address(run):
    by_the_client = written(run, "client")
    assert len(by_the_client) > 1
    files = {*run.service.folder.rglob("*"), *by_the_client}
    marked = {
        path.name
        for path in filter(Path.is_file, files)
        if holds(bytes(path) + path.read_bytes(), SECRET, OPEN, *ADDRESS)
    }
    assert marked == {"prompts.txt", "model.out"}


def test_a_crash_dumps_no_core(run, tmp_path):
    assert run.dumped == {"relay": False, "node-1": False}
    ordinary = [*CORES, "sh", "-c", "echo; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(ordinary, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        assert dumps_core(process)
