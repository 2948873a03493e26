"""Runs sandboxes for the TypeScript tests. Each line of input is a call, and gets one of output."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack

from msgspec.structs import replace

import underseal
from client.session.test_faults import FAILS
from support.service import edited_service, refresh_logs
from underseal_core.ohttp.exchange import ServerRequest
from underseal_core.protocol.manifest import Node
from underseal_net.server import cors
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox import Sandbox
from underseal_sandbox.plan import Fault

OPENED = []  # What the gateways found inside each chunked request, padding included.


def spy_on_gateways():
    original = ServerRequest._open

    def keep(request, *arguments):
        plaintext = original(request, *arguments)
        if request._chunked:
            if not OPENED or OPENED[-1][0] is not request:
                OPENED[:] = [*OPENED[-7:], (request, bytearray())]
            OPENED[-1][1].extend(plaintext)
        return plaintext

    ServerRequest._open = keep


def renew(publisher, seconds=1):
    def later(manifest):
        releases = (replace(each, expires=each.expires + seconds) for each in manifest.releases)
        return replace(manifest, releases=tuple(releases))

    publisher.append(later)


class Calls:
    def __init__(self, stack):
        self._stack = stack.enter_context(ExitStack())
        self._sandbox = None

    def faults(self):
        """Gives the check that each fault must fail."""
        return {fault: {**FAILS, "twin-node": "key"}[fault] for fault in Fault}

    def cors(self):
        return dict(cors.ON_EVERY_REPLY)

    def up(self, options):
        self._stack.close()
        sandbox = self._sandbox = self._stack.enter_context(Sandbox(relay_rate=0, **options))
        return {"service": sandbox.service.read_text(), "apiKey": sandbox.api_key}

    def start(self, *names):
        self._sandbox.start(*names)

    def stop(self, *names):
        self._sandbox.stop(*names)

    def set(self, party, values):
        vars(self._sandbox.parties[party]).update(values)

    def active(self):
        return self._sandbox.parties["model"].active

    def prompts(self, party="model"):
        """Returns what a model has been asked since the last call."""
        received = self._sandbox.parties[party].received
        posts = [received.popleft() for _ in range(len(received))]
        return [
            {"path": each.path, "headers": each.headers, "body": each.body.decode("latin-1")}
            for each in posts
            if each.method == "POST"
        ]

    def opened(self):
        return OPENED[-1][1].decode("latin-1")

    def all_opened(self):
        """Returns the last few, since the last call."""
        return [OPENED.pop(0)[1].decode("latin-1") for _ in range(len(OPENED))]

    def converse(self, relay, turns):
        """Holds a conversation with the Python client, with a cache."""
        with underseal.Client(edited_service(self._sandbox, relay=relay), cache=True) as client:
            for turn in turns:
                client.post("/v1/chat/completions", json=turn).raise_for_status()

    def ask(self, relay, path, body):
        """Sends a request with the Python client."""
        service = edited_service(self._sandbox, relay=relay)
        with underseal.Client(service, api_key=self._sandbox.api_key) as client:
            return client.post(path, content=body.encode()).status_code

    def revoke(self, node):
        self._sandbox.publisher.update(lambda manifest: replace(manifest, releases=()))
        self._sandbox.stop(node)
        self._sandbox.start(node)
        self._sandbox.stop("log")  # The other nodes go on stapling the manifest from before.

    def grow(self, entries, nodes):
        """Lengthens the log, and then the roster."""
        publisher = self._sandbox.publisher
        for _ in range(entries):
            renew(publisher)
        more = [Node(f"n{n}", f"{n:032x}", models=("other",)) for n in range(nodes)]
        publisher.update(lambda manifest: replace(manifest, nodes=(*manifest.nodes, *more)))
        refresh_logs(self._sandbox)

    def list_only(self, names):
        """Lets only these nodes serve the model. The others stay in the roster."""

        def change(manifest):
            nodes = (
                replace(n, models=() if n.name in names else ("other",)) for n in manifest.nodes
            )
            return replace(manifest, nodes=tuple(nodes))

        self._sandbox.publisher.append(change)
        self._sandbox.publisher.cosign()
        refresh_logs(self._sandbox)

    def fork(self, step):
        """The first step adds an entry, and the second puts another in its place."""
        sandbox, twin = self._sandbox, self._sandbox.plan.path("twin")
        if step == 1:
            shutil.copytree(sandbox.publisher.directory, twin)
            renew(sandbox.publisher)
            sandbox.publisher.cosign()
            return refresh_logs(sandbox)
        sandbox.stop("node-1", "log")
        shutil.rmtree(sandbox.publisher.directory)
        shutil.copytree(twin, sandbox.publisher.directory)
        renew(Publisher(sandbox.publisher.directory).claim(), seconds=2)
        return sandbox.start("log", "node-1")


def main():
    spy_on_gateways()
    os.fsync = lambda _: None  # Nothing here outlives the test, and the log grows much faster.
    out, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as state, ExitStack() as stack:
        os.environ["UNDERSEAL_STATE_DIR"] = state
        calls = Calls(stack)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(calls, name)(*arguments)), file=out, flush=True)


main()
