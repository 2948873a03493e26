"""Binary HTTP requests and responses, and the cover records inside a response."""

from functools import partial

from fuzz.harness import Target, however_cut, no_error
from support import events
from underseal_core import bhttp, cover

target = Target()

FIELDS = (("content-type", "application/json"), cover.request_field(cover.Mode.STREAM))
REQUEST = bhttp.RequestHead("POST", "https", "example.com", "/v1/messages?beta=true", FIELDS)
RESPONSE = bhttp.ResponseHead(200, FIELDS)


def messages(head):
    yield bhttp.encode(head)
    yield bhttp.encode(head, b"content" * 10, FIELDS) + bytes(5)
    yield bhttp.encode_head(head) + bhttp.encode_content(b"piece") * 2 + bhttp.encode_end(FIELDS)


def decode(kind, pieces):
    decoder = kind(4096)
    content = b"".join(map(decoder.feed, pieces))
    decoder.finish()
    return decoder.head, content, decoder.trailers


def round_trip(kind, data):
    message = however_cut(partial(decode, kind), data)
    with no_error():
        assert decode(kind, [bhttp.encode(*message)]) == message
    return message[0]


@target.parser(lambda: messages(REQUEST))
def request(data):
    cover.requested_mode(round_trip(bhttp.RequestDecoder, data).fields)


@target.parser(lambda: [*messages(RESPONSE), b"\x01\x40\x67\x00" + bhttp.encode(RESPONSE)[1:]])
def response(data):
    round_trip(bhttp.ResponseDecoder, data)


def streams():
    return (
        opening + b"".join(middle) + closing
        for opening, middle, closing in (api(events.tokens(3)) for api in events.APIS)
    )


def shaped(data, close=cover.Shaper.end):
    shaper, decoder = cover.Shaper(cover.Mode.STREAM), bhttp.ResponseDecoder()
    shaper.head(200, events.LINES if data.startswith(b"{") else events.SSE)
    shaper.data(data[: len(data) // 2])
    content = decoder.feed(shaper.tick())
    shaper.data(data[len(data) // 2 :])
    close(shaper)
    while not shaper.finished:
        content += decoder.feed(shaper.tick())
    return content


def covered():
    yield shaped(b"broken", cover.Shaper.abort)
    yield from map(shaped, streams())


def unshape(pieces):
    unshaper = cover.Unshaper()
    data = b"".join(map(unshaper.feed, pieces))
    unshaper.finish()
    return unshaper.head, data


@target.parser(covered)
def cover_records(data):
    head, answer = however_cut(unshape, data)
    assert 200 <= head[0] <= 599
    assert len(answer) <= 575 * len(data)


@target.parser(streams)
def cover_coding(data):
    with no_error():
        assert unshape([shaped(data)])[1] == data
