"""What `aiohttp_hooks` assumes of aiohttp. After a failure here, read aiohttp's change."""

import inspect
import re
from email.utils import parsedate_to_datetime

import pytest
from aiohttp import web
from aiohttp.http import RawRequestMessage, StreamWriter

from support import wire
from support.data import ROOT
from underseal_net import server
from underseal_net.server import aiohttp_hooks
from underseal_net.server.aiohttp_hooks import Connection, _Whole, _Writer

LINGERING = server.Limits(linger_time=0.01)
OVERRIDDEN = {
    (Connection, "connection_made"): "transport",
    (Connection, "connection_lost"): "exc",
    (Connection, "data_received"): "data",
    (Connection, "pause_writing"): "",
    (Connection, "resume_writing"): "",
    (Connection, "handle_error"): "request status exc message",
    (_Writer, "write_headers"): "status_line headers",
}


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


def test_exactly_these_methods_are_overridden_and_their_signatures_hold():
    found = {
        (ours, name): " ".join(parameters(getattr(ours.__base__, name)))
        for ours in (Connection, _Writer)
        for name in vars(ours)
        if not name.startswith(("__", "_abc")) and hasattr(ours.__base__, name)
    }
    assert found == OVERRIDDEN


def test_no_field_of_ours_hides_one_of_aiohttps():
    ours = set(re.findall(r"self\.(\w+)(?::.+)? = ", inspect.getsource(Connection.__init__)))
    assert "wire" in ours
    assert not ours & set(dir(web.RequestHandler))


def test_what_is_built_by_position_keeps_its_order():
    assert parameters(StreamWriter.__init__)[:2] == ["protocol", "loop"]
    wanted = ["message", "payload", "protocol", "payload_writer", "task", "loop"]
    assert parameters(web.BaseRequest.__init__)[:6] == wanted
    assert {"method", "version", "chunked", "should_close", "_replace"} <= set(
        dir(RawRequestMessage)
    )


def test_every_option_of_ours_is_one_that_aiohttp_names():
    given = set(re.findall(r"(?m)^ +(\w+)=", inspect.getsource(Connection.__init__)))
    assert "max_headers" in given
    assert given <= set(parameters(web.RequestHandler.__init__))


@pytest.mark.parametrize(
    ("owner", "name"), [hook for hook in OVERRIDDEN if not hook[1].endswith("_writing")]
)
async def test_aiohttp_still_calls_each_hook(monkeypatch, owner, name):
    calls, hook = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(name), hook(*a, **k))[1])
    async with server.serve(None, "127.0.0.1:0", drain_time=0) as listener:
        assert (await wire.ask(listener.url, b"\1 / HTTP/1.1\r\n\r\n")).status == 400
    assert calls


@pytest.mark.parametrize("options", [{}, {"cors_fields": "a"}, {"limits": LINGERING}])
@pytest.mark.parametrize("start", [b"GET / HTTP/1.1", b"GET / HTTP/1.0"])
async def test_a_whole_answer_is_what_aiohttp_would_send(options, start):
    fields = (("Content-Type", "a/b"), ("Incremental", "?1"))
    kinds = []

    async def handle(request):
        quick = request.headers["Host"] == "quick"
        response = server.whole(request, fields, b"abc") if quick else usual
        kinds.append(type(response))
        return response

    usual = web.Response(headers=fields, body=b"abc")
    async with server.serve(handle, "127.0.0.1:0", drain_time=0, **options) as listener:
        replies = [
            await wire.ask(listener.url, b"%b\r\nHost: %b\r\n\r\n" % (start, host))
            for host in (b"quick", b"usual")
        ]
    assert (kinds[0] is _Whole) == start.endswith(b"1.1")
    for reply in replies:
        assert parsedate_to_datetime(reply.headers.pop("date")).year > 2000
        assert (reply.status, reply.content) == (200, b"abc")
    assert replies[0].headers == replies[1].headers


def test_no_other_file_reaches_into_aiohttp():
    inside = r"(from|import) aiohttp\.|web\.(RequestHandler|Server\))|request\.(protocol|writer|_)"
    files = [p for p in ROOT.glob("*/underseal*/**/*.py") if re.search(inside, p.read_text())]
    assert [file.stem for file in files] == [aiohttp_hooks.__name__.rpartition(".")[2]]
