"""Sends generated requests through the gateway's guard to a real server, which must stay up.

As a module, it is `make servers-long`.
"""

import json
import sys
import time
from collections import Counter
from random import Random

import httpx

from servers import real
from support import generated
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.minimal.table.servers import READS
from underseal_core.minimal.table.spellings import Usual
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server, ranges

OUTPUT = 8
_NO_OPTIONS = {"prompt", "input", "documents", "context", "num_predict", "max_tokens"}
_NO_OPTIONS |= {"max_completion_tokens", "max_output_tokens", "stream"}


def fitted(server, path, body, **model):
    call = minimal.parse("POST", path, [], json.dumps({"model": real.MODEL, **body}).encode())
    return for_server(call, Model(real.MODEL, "0" * 64, server, **model))


def send(server, path, body, **model):
    fields, content, *_ = fitted(server.name, path, body, **model)
    return server.http.post(path, headers=fields, content=content)


def _options(server):
    """Returns the options that the server reads on each route, with `bool` for each flag."""
    ranged = {name.partition(".")[0] for name in ranges.RANGES[server]}
    ranged |= {"reasoning_format", "truncation_side", "suffix"}
    found = {}
    for path, read in READS[server].items():
        table = ROUTES[path].shape.rules
        table = _inner(table["options"]).rules if "options" in table else table
        found[path] = {
            name: bool if _inner(rule) is rules.flag else None
            for name, rule in table.items()
            if (name in read or "/api/" in path) and name not in _NO_OPTIONS
            if name in ranged or _inner(rule) is rules.flag
        }
    return found


def _inner(rule):
    return getattr(rule, rule.__struct_fields__[0]) if isinstance(rule, Usual) else rule


def run(server, count, first=0):
    """Runs until `count` requests have reached the server. Returns a tally, and what ended it."""
    tally, fatal, options = Counter(), [], _options(server.name)
    processes, seed, slowest = server.processes(), first - 1, 0.0
    while tally["sent"] < count:
        seed += 1
        path, body = generated.request(Random(seed), server.name, options, OUTPUT)
        began = time.monotonic()
        try:
            status = send(server, path, body).status_code
        except Refusal:
            tally["refused by the gateway"] += 1
            continue
        except httpx.TransportError as error:
            status = type(error).__name__
        tally.update(["sent", status])
        slowest = max(slowest, time.monotonic() - began)
        if server.dropped_grammar():
            fatal.append((seed, path, body, "the schema was not enforced"))
        if status not in (200, 400) or not tally["sent"] % 50 or tally["sent"] == count:
            plain = {"prompt": "Hello", "max_tokens": 1}
            try:
                well = send(server, "/v1/completions", plain).is_success
            except httpx.TransportError:
                well = False
            if not (well and processes <= server.processes()):
                fatal.append((seed, path, body, server.said()[-1500:]))
                server.stop()
                server.start()
                processes = server.processes()
    return dict(tally) | {"slowest": round(slowest, 1)}, fatal


if __name__ == "__main__":
    count, *names = sys.argv[1:]
    ended = 0
    for name in names or real.SERVERS:
        with real.serve(name, weights=real.TINIER) as running:
            tally, fatal = run(running, int(count))
        print(f"{name}: {tally}; {len(fatal)} faults", *fatal, sep="\n", flush=True)
        ended += len(fatal)
    sys.exit(bool(ended))
