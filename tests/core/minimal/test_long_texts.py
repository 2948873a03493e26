"""Keeping a text raw changes nothing that is sent or refused."""

import json
from unittest import mock

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import json_body, long_texts
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.manifest import Model

PATHS = [path for path, route in ROUTES.items() if "messages" in route.shape.rules]
PROSE = 'Zoë said "\\o/"\t\b\f\r\n\x7f\u2028 😀 '
TEXT = json.dumps(PROSE * 60, ensure_ascii=False).encode()[1:-1]
ODD = [
    *(b"\\/", b"\\u00eb", b"\\u0001", b"\\\\u", b"\\ud83d", b"\\x", b"\\", b'"', b"\n", b"\0"),
    *(b"\xff", b"\xc3", b"\xed\xa0\xbd", b"\xc0\x80", b"[", b"{", b"}", b",", b" ", b"1.50"),
]


@pytest.fixture(autouse=True, scope="module")
def small_bodies_too():
    with mock.patch.object(long_texts, "LARGE_BODY", 0):
        yield


def body(rest=b"", content=b'"%b"' % TEXT):
    return b'{"model":"m","messages":[{"role":"user", "content": %b }]%b}' % (content, rest)


def outcome(path, data):
    try:
        call = minimal.parse("POST", path, [], data)
        return call.minimal(Model("m", "0" * 64, "vllm")), call.dropped
    except Refusal as refusal:
        return refusal.status, str(refusal)


def same_either_way(path, data):
    with (
        mock.patch.object(long_texts, "read", json_body.read),
        mock.patch.object(long_texts, "pieces", lambda document: [msgspec.json.encode(document)]),
    ):
        expected = outcome(path, data)
    assert outcome(path, data) == expected


@pytest.mark.parametrize("path", PATHS)
def test_a_long_text_stays_raw_and_leaves_as_it_would_have(path):
    text = long_texts.read(body())["messages"][0]["content"]
    assert long_texts.is_raw_text(text)
    assert long_texts.decoded(text) == PROSE * 60
    same_either_way(path, body(b',"temperature":0.50,"user":"me"'))


@given(
    st.lists(st.sampled_from([*ODD[:4], b"\\ud83d\\ude00", b"\\\\", b"\\n", b"u", "😀ë".encode()])),
    st.integers(1, 20),
)
def test_escapes_are_respelled_wherever_a_window_ends(parts, window):
    data = body(content=b'"%b%b"' % (b"".join(parts), TEXT))
    with mock.patch.object(long_texts, "_WINDOW", window):
        assert long_texts.is_raw_text(long_texts.read(data)["messages"][0]["content"])
        same_either_way(PATHS[0], data)


def test_pieces_share_raw_texts_and_cut_long_strings():
    raw, long = msgspec.Raw(b'"%b"' % TEXT), (PROSE + "\0") * 5000
    document = {"a": [{"b": long, "c": raw}, "\0", long], "d": [1, 2], "e": msgspec.Raw(b"0.50")}
    pieces = long_texts.pieces(document)
    assert b"".join(pieces) == msgspec.json.encode(document)
    assert max(map(len, pieces)) < len(long.encode())
    assert any(getattr(piece, "obj", None) is raw for piece in pieces)


@pytest.mark.parametrize("odd", ODD)
def test_anything_odd_is_mended_or_refused_as_in_any_text(odd):
    same_either_way(PATHS[0], body(content=b'"%b%b"' % (TEXT, odd)))
    same_either_way(PATHS[0], body(b',"stop":"%b","stop":"last"' % odd))


@given(st.sampled_from(PATHS), st.integers(-40, 50), st.sampled_from(ODD))
@example(PATHS[0], 0, b"\xef\xbb\xbf")
def test_wherever_it_stands(path, place, odd):
    data = body(b',"stop":["a"],"top_p":0.5')
    same_either_way(path, data[:place] + odd + data[place:])


@pytest.mark.parametrize(
    "data",
    [
        body(b',"stop":%b%b' % (b"[" * 64, b"]" * 64)),
        body(b',"stop":%b%b' % (b"[" * 100_000, b"]" * 100_000)),
        body(b',"seed":' + b"1" * 401),
        body(b',"stop":[%b0]' % (b"0," * json_body.MAX_VALUES)),
        body(b',"stop":[%b0]' % (b"[]," * json_body.MAX_VALUES)),
        body(content=b"0." + b"1" * 2000),
        body(content=b"0.5"),
    ],
    ids=["deep", "very deep", "digits", "values", "lists", "long fraction", "fraction"],
)
def test_the_limits_hold_and_a_fraction_is_no_text(data):
    assert outcome(PATHS[0], data)[0] in (400, 413)
    same_either_way(PATHS[0], data)
